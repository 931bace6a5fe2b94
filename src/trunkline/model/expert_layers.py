"""Fast layers for fused experts, whose weights are [experts, ., .] parameters and not linear layers.

Each one runs the module's own forward on other weights, so it fits every architecture and every kernel for experts.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from trunkline.model.memory import free_bytes

MERGED_SHARE = 4  # merged weights take at most a quarter of the free memory, since the KV cache may take half
_ALIGNMENT = 8  # torch's grouped product needs rows of a multiple of 16 bytes

Cast = Callable[[Tensor, torch.dtype], Tensor]


def adapts_parameter(module: nn.Module) -> bool:
    """Returns whether `module` is PEFT's wrapper for one of the `target_parameters`."""
    return type(module).__name__ == "ParamWrapper"


def in_half_precision(module: Any, dtype: torch.dtype, cast: Cast | None) -> Callable[..., Any] | None:
    """Returns a forward that computes fp32 experts in `dtype`, or None. Autocast does not cover the grouped product.

    With a `cast`, it makes the copies once and gives no gradients. Otherwise each call makes them, as autocast would.
    """
    if dtype == torch.float32 or not hasattr(module, "is_transposed"):  # transformers sets it on fused experts
        return None
    names = [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
    weights = [getattr(module, name) for name in names]
    aligned = all(size % _ALIGNMENT == 0 for weight in weights for size in weight.shape[1:])
    if not (weights and aligned and all(is_present(weight) and weight.dtype == torch.float32 for weight in weights)):
        return None
    if cast:
        return _with_weights(module, {name: cast(getattr(module, name), dtype) for name in names}).forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        return _with_weights(module, {name: getattr(module, name).to(dtype) for name in names}).forward(*args, **kwargs)

    return forward


class Merger:
    """Merges adapters on parameters once for a rollout, while there is room. PEFT would do it for every token.

    PEFT's own code computes the merged weights, so they are the trainer's bit for bit, in every precision.
    """

    def __init__(self, dtype: torch.dtype, cast: Cast) -> None:
        self._dtype, self._cast = dtype, cast
        self._room: int | None = None  # in bytes. It is measured only if the model has such an adapter

    def __call__(self, module: Any) -> Callable[..., Any] | None:
        """Returns a forward for PEFT's wrapper `module` that reads merged copies of the weights, or None."""
        wrappers = [module]  # there is one for each adapted weight of a layer, one inside the other
        while adapts_parameter(wrappers[-1].base_layer):
            wrappers.append(wrappers[-1].base_layer)
        layer, weights = wrappers[-1].base_layer, [wrapper.get_param() for wrapper in wrappers]
        hooked = any(one._forward_hooks or one._forward_pre_hooks for one in wrappers[1:]) or "forward" in vars(layer)
        if hooked or any(one.merged or one.disable_adapters for one in wrappers) or not all(map(is_present, weights)):
            return None
        if self._dtype == torch.float32 and any(weight.dtype != torch.float32 for weight in weights):
            return None  # the probe widens each block's own weights as it runs, and would miss the copies
        device, size = weights[0].device, sum(weight.nbytes for weight in weights)
        self._room = free_bytes(device) // MERGED_SHARE if self._room is None else self._room
        if size > self._room:
            return None
        self._room -= size
        half = None if self._dtype == torch.float32 else self._dtype
        with torch.autocast(device.type, half, enabled=bool(half), cache_enabled=False), ExitStack() as stack:
            for wrapper in wrappers:
                stack.enter_context(wrapper._activate_lora(wrapper.active_adapters))
            merged = {wrapper.parameter_name: wrapper.get_param() for wrapper in wrappers}
        twin = _with_weights(layer, {name: self._cast(weight, weight.dtype) for name, weight in merged.items()})
        twin.training = False
        return twin  # calling it runs the layer's hooks, which it shares


def is_present(weight: Any) -> bool:
    """Returns whether `weight` holds all its values, and is neither a shard nor a placeholder."""
    return type(weight) is nn.Parameter and weight.numel() > 0 and 0 not in weight.stride()


def _with_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """Returns a shallow copy of `module` that reads `weights` in place of its own."""
    twin = copy.copy(module)
    vars(twin).pop("forward", None)
    vars(twin)["_parameters"] = {**module._parameters, **weights}
    return twin
