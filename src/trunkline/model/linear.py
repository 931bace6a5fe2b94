"""Faster fp32 matrix products on the CPU, through oneDNN.

torch's default, MKL, is slow on the few rows of a decoding step, and slow at any size on AMD. The oneDNN
operators are private, so they are checked against the plain product before use. The choice follows from the
CPU's maker and never from a timing, because a run must round the same way every time it is repeated.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MIN_WEIGHTS = 1 << 16  # below this, the cost of a oneDNN call exceeds what it saves
MIN_ROWS = 3  # one or two rows are a matrix-vector product, which MKL does best
PACKED_FOR_ROWS = 32


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _prepack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), PACKED_FOR_ROWS)


@cache
def onednn_works() -> bool:
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in [(5, 48), (40, 48), (40,)])
    with suppress(AttributeError, RuntimeError, TypeError), torch.autocast("cpu", enabled=False):
        layouts = [weight, weight.T.contiguous().T, _prepack(weight)]
        return all(torch.allclose(_onednn(x, w, bias), F.linear(x, weight, bias), atol=1e-4) for w in layouts)
    return False


@cache
def onednn_wins_on_many_rows() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor()) and onednn_works()


def _eligible(weight: Tensor) -> bool:
    present = 0 not in weight.stride()  # and no placeholder for a sharded weight
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS and present


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on many rows, outside autograd."""
    if _eligible(weight) and onednn_wins_on_many_rows() and not torch.is_autocast_enabled("cpu"):
        return _onednn(x.contiguous(), weight, bias)
    return F.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            product(grad, weight.T) if ctx.needs_input_grad[0] else None,
            product(rows.T, x.reshape(-1, x.shape[-1]).T) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _weight(module: Any) -> Tensor:
    """[out, in], which GPT-2's `Conv1D` stores transposed."""
    return module.weight.T if type(module) is Conv1D else module.weight


def _for_training(module: Any) -> Callable[[Tensor], Tensor]:
    return lambda x: _Linear.apply(x, _weight(module), module.bias)


def _for_decoding(module: Any) -> Callable[[Tensor], Tensor]:
    plain, packed, bias = module.forward, _prepack(_weight(module)), module.bias
    fewest = MIN_ROWS * _weight(module).shape[1]
    return lambda x: _onednn(x, packed, bias) if x.numel() >= fewest else plain(x)


@contextmanager
def fast_linears(model: nn.Module, *, decoding: bool) -> Iterator[None]:
    """Speeds up the model's plain linear layers while open. Decoding uses a prepacked copy of the weights."""
    wanted = onednn_works() if decoding else onednn_wins_on_many_rows()
    layers: list[Any] = [
        module
        for module in (model.modules() if wanted and not torch.is_autocast_enabled("cpu") else ())
        if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module) and _eligible(_weight(module))
    ]
    try:
        for module in layers:
            module.forward = _for_decoding(module) if decoding else _for_training(module)
        yield
    finally:
        for module in layers:
            vars(module).pop("forward", None)
