"""The kernels for a layer's rows, as functions on fp32 tensors on the CPU. The caller checks `usable()` first."""

from math import prod
from typing import Any

import torch
from torch import Tensor, get_num_threads

from trunkline.cpu.build import library
from trunkline.cpu.memory import empty

NORM_RUNS = 32  # of rows, each with a weight gradient of its own, so that no sum depends on the threads


def product(x: Tensor, weight: Tensor, total: Tensor | None = None) -> Tensor:
    """[..., inputs] times the transpose of [outputs, inputs], at any strides. It is added to `total` if given."""
    (outputs, inputs), rows = weight.shape, prod(x.shape[:-1])
    assert x.shape[-1] == inputs and x.dtype is weight.dtype is torch.float32
    result = empty((*x.shape[:-1], outputs)) if total is None else total  # no view, or it could not be changed in place
    x, y = x.reshape(rows, inputs), result.view(rows, outputs)
    whole = outputs - outputs % library().panel_width() if inputs and y.stride(1) == 1 else 0
    operands = x.data_ptr(), *x.stride(), weight.data_ptr(), *weight.stride(), y.data_ptr(), y.stride(0)
    library().product(*operands, rows, whole, inputs, total is not None, get_num_threads())
    if whole < outputs:
        y[:, whole:].addmm_(x, weight[whole:].T, beta=total is not None)
    return result


class Packed:
    """`F.linear` without gradients, on a copy of the [outputs, inputs] weight laid out in the order of use."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        (self._outputs, self._inputs), self._bias, panel = weight.shape, bias, library().panel_width()
        self._padded = -(-self._outputs // panel) * panel
        self._panels = empty((self._padded, self._inputs))
        library().pack(weight.data_ptr(), *weight.stride(), *weight.shape, self._panels.data_ptr(), get_num_threads())

    def __call__(self, x: Tensor) -> Tensor:
        *rows, inputs = x.shape
        assert inputs == self._inputs and x.dtype is torch.float32
        x, y = x.contiguous(), x.new_empty(*rows, self._padded)
        if count := x.numel() // inputs:
            library().packed_product(
                x.data_ptr(), self._panels.data_ptr(), y.data_ptr(), count, self._padded, inputs, get_num_threads()
            )
        y = y if self._padded == self._outputs else y[..., : self._outputs].contiguous()
        return y if self._bias is None else y.add_(self._bias)


def norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """x / rms(x) * (weight + offset), for [..., width] and [width]."""
    assert x.shape[-1] == len(weight) and x.dtype is torch.float32
    return (_Norm.apply if torch.is_grad_enabled() else _norm)(x.contiguous(), weight, epsilon, offset)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up for [..., width] each, without gradients."""
    assert gate.shape == up.shape and gate.dtype is up.dtype is torch.float32
    gate, up, y = gate.contiguous(), up.contiguous(), empty(gate.shape)
    library().gated(gate.data_ptr(), up.data_ptr(), y.data_ptr(), *_rows(y), get_num_threads())
    return y


def gated_backward(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `gated`'s two inputs."""
    d_gate, d_up = empty(gate.shape), empty(up.shape)
    tensors = gate.contiguous(), up.contiguous(), grad.contiguous(), d_gate, d_up
    library().gated_backward(*(tensor.data_ptr() for tensor in tensors), *_rows(gate), get_num_threads())
    return d_gate, d_up


def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """For [rows, vocabulary]: the probabilities, and as [rows, 3] the top logit, its -log p, and the entropy."""
    logits, probs, summary = logits.contiguous(), empty(logits.shape), logits.new_empty(len(logits), 3)
    library().softmax(logits.data_ptr(), probs.data_ptr(), summary.data_ptr(), *logits.shape, get_num_threads())
    return probs, summary


def _rows(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


def _norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    y = empty(x.shape)
    library().norm(x.data_ptr(), weight.data_ptr(), y.data_ptr(), *_rows(x), epsilon, offset, get_num_threads())
    return y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = epsilon, offset
        return _norm(x, weight, epsilon, offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x, d_weights = empty(x.shape), x.new_zeros(NORM_RUNS, len(weight))
        tensors = x, weight, grad.contiguous(), d_x, d_weights
        addresses = (tensor.data_ptr() for tensor in tensors)
        library().norm_backward(*addresses, NORM_RUNS, *_rows(x), *ctx.settings, get_num_threads())
        return d_x, d_weights.sum(0) if ctx.needs_input_grad[1] else None, None, None
