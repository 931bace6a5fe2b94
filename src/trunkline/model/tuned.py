"""Faster stand-ins for the forwards of common modules, which are in place only while trunkline runs the model.

A norm or a gated layer is known by what it computes on made-up values, and never by its class.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import signature
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trunkline.kernels import layers
from trunkline.kernels.check import usable
from trunkline.model import linear

Forward = Callable[[Tensor], Tensor]
Forwards = dict[nn.Module, Forward]
_GATED = ("gate_proj", "up_proj", "down_proj")
_known: "WeakKeyDictionary[nn.Module, Any]" = WeakKeyDictionary()


def tuned_forwards(model: nn.Module, dtype: torch.dtype, *, decoding: bool) -> Forwards:
    """For `decoding`, they hold copies of the weights as these are now, and give no gradients."""
    forwards: Forwards = {}

    def visit(module: nn.Module) -> None:
        if "forward" in vars(module):  # someone else's
            return
        if forward := _for_decoding(module, dtype) if decoding else _for_training(module, dtype):
            forwards[module] = forward
            return
        if dtype == torch.float32 and (forward := _by_kernel(module, decoding)):
            forwards[module] = forward
        for child in module.children():
            visit(child)

    with torch.no_grad():
        for child in model.children():
            visit(child)
    return forwards


@contextmanager
def using(forwards: Forwards) -> Iterator[None]:
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


def saves_less(model: nn.Module) -> bool:
    """Whether its norms and gated layers keep only their inputs for the backward pass."""
    gated = [module for module in model.modules() if set(_GATED) <= dict(module.named_children()).keys()]
    return bool(gated) and all(_by_kernel(module, False) for module in gated)


def _weight(module: Any) -> Tensor | None:
    """A plain linear layer's [out, in], which GPT-2's `Conv1D` stores transposed, unless it is sharded."""
    if type(module) not in (nn.Linear, Conv1D) or not _present(module.weight):
        return None
    return module.weight.T if type(module) is Conv1D else module.weight


def _present(weight: Any) -> bool:
    return type(weight) is nn.Parameter and weight.numel() > 0 and 0 not in weight.stride()


def _hooked(module: nn.Module) -> bool:
    return any(one._forward_hooks or one._forward_pre_hooks or "forward" in vars(one) for one in module.modules())


def _for_training(module: Any, dtype: torch.dtype) -> Forward | None:
    weight = _weight(module)
    if weight is None or dtype != torch.float32 or not (linear.worth_tuning(weight) and linear.mkl_is_slow()):
        return None
    return lambda x: linear.Linear.apply(x, _weight(module), module.bias)


def _for_decoding(module: Any, dtype: torch.dtype) -> Forward | None:
    adapted = dtype == torch.float32 and _is_plain_lora(module)  # in half precision, folding it in would round it away
    layer = module.base_layer if adapted else module
    if (weight := _weight(layer)) is None:
        return None
    if dtype not in (weight.dtype, torch.float32):  # cast once, and not for each token
        return partial(F.linear, weight=weight.to(dtype), bias=None if layer.bias is None else layer.bias.to(dtype))
    if not linear.worth_tuning(weight):
        return None
    for name in module.active_adapters if adapted else ():
        weight = weight.addmm(module.lora_B[name].weight, module.lora_A[name].weight, alpha=module.scaling[name])
    return linear.packed(weight, layer.bias)


def _is_plain_lora(module: Any) -> bool:
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    simple = not (module.lora_variant or module.merged or module.disable_adapters or _hooked(module))
    return simple and all(name in module.lora_B and module.lora_B[name].bias is None for name in module.active_adapters)


def _by_kernel(module: Any, decoding: bool) -> Forward | None:
    if module not in _known:
        alone = len(signature(module.forward).parameters) == 1  # a gated norm takes its gate as a second argument
        _known[module] = alone and (_norm_settings(module) or _is_gated(module))
    if not (found := _known[module]):
        return None
    if not all(weight.is_cpu and weight.dtype == torch.float32 for weight in module.parameters()) or not usable():
        return None
    if found is not True:
        if not _present(module.weight):
            return None
        norm = partial(layers.norm, epsilon=found[0], offset=found[1])
        if decoding:
            return partial(norm, weight=module.weight)
        return lambda x: linear.remakable(norm(x, module.weight), norm, x, module.weight)
    gate, up, down = (getattr(module, name) for name in _GATED)
    if any(_hooked(child) for name, child in module.named_children() if name not in _GATED):
        return None
    if decoding:
        return lambda x: down(layers.gated(gate(x), up(x)))
    if type(down) is nn.Linear and _present(down.weight) and not _hooked(down):
        return lambda x: _Gated.apply(gate(x), up(x), down.weight, down.bias)
    return lambda x: down(_Gated.apply(gate(x), up(x), None, None))


def _norm_settings(module: Any) -> tuple[float, float] | None:
    """The epsilon, and what is added to the weight, if it is an RMS norm."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    weights = dict(module.named_parameters())
    if not isinstance(epsilon, float) or weights.keys() != {"weight"} or weights["weight"].ndim != 1:
        return None
    weight, x = _made_up(len(weights["weight"]))
    normed = F.rms_norm(x, [len(weight)], None, epsilon)
    result = _tried(module, x, _parameters={**module._parameters, "weight": weight})
    return next(((epsilon, offset) for offset in (0.0, 1.0) if _same(result, normed * (weight + offset))), None)


def _is_gated(module: Any) -> bool:
    children = dict(module.named_children())
    others = [child for name, child in children.items() if name not in _GATED]
    if not set(_GATED) <= children.keys() or len(others) > 1 or any(isinstance(c, nn.Dropout) for c in others):
        return False
    weight, x = _made_up(8)
    stand_ins = dict(zip(_GATED, (lambda x: x * weight, lambda x: x.flip(-1), lambda x: x.roll(1, -1)), strict=True))
    result = _tried(module, x, _modules=module._modules | stand_ins)
    return _same(result, (F.silu(x * weight) * x.flip(-1)).roll(1, -1)) and not _drops(module)


def _drops(module: nn.Module) -> bool:
    return any("drop" in name and value for name, value in vars(module).items() if isinstance(value, float))


def _made_up(width: int) -> tuple[Tensor, Tensor]:
    """A weight, and [1, 4, width] inputs from tiny to huge, so that an epsilon or a clamp shows."""
    values = torch.randn(5, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return values[0], (values[1:] * torch.tensor([[1e-4], [1e-2], [1.0], [1e2]]))[None]


def _tried(module: nn.Module, x: Tensor, **replaced: Any) -> Any:
    twin = copy.copy(module)
    vars(twin).update(replaced)
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        return twin.forward(x)
    return None


def _same(result: Any, expected: Tensor) -> bool:
    return (
        isinstance(result, Tensor) and result.shape == expected.shape and torch.allclose(result, expected, 1e-5, 1e-12)
    )


class _Gated(torch.autograd.Function):
    """silu(gate) * up, and then a linear layer if given its weight. The product is not kept, but made again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        inner = layers.gated(gate, up)
        return inner if weight is None else linear.product(inner, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        (gate, up, weight), rest = ctx.saved_tensors, [None, None]
        if weight is not None:
            inner = layers.gated(gate, up) if ctx.needs_input_grad[2] else None
            grad, *rest = linear.gradients(grad, inner, weight, (True, *ctx.needs_input_grad[2:]))  # type: ignore[assignment]
        return *layers.gated_backward(gate, up, grad), *rest
