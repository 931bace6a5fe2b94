"""Tells whether steps that were recorded for an earlier rollout still compute what the model does now.

A CUDA graph holds operations, their numbers and the addresses of their tensors, and runs no Python. So a small forward
is traced at that same level. New values in the same tensors leave the trace as it was. Anything else changes it:
a weight that has moved, a hook, an adapter that is switched off, another precision.
"""

import weakref
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trunkline.model.policy import Policy
from trunkline.sampling.sampler import LogitsHook
from trunkline.tree.attention import LayerSpec

Signature = list[object]


def step_signature(policy: Policy, hook: LogitsHook | None) -> Signature | None:
    """Must be called in the state that the model decodes in. It returns None for a forward that cannot be traced."""
    trace = _Trace()

    def attend(query: Tensor, key: Tensor, value: Tensor, spec: LayerSpec) -> Tensor:
        trace.entries.append((spec, key.shape, key.dtype))
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    try:
        with trace:
            ids = torch.zeros(2, dtype=torch.long, device=policy.device)
            hidden = policy.extend(ids, ids, attend)
            logits = policy.head.logits(hidden)
            if hook:
                hook(hidden, logits)
        # A kernel that is not a torch operation reads these unseen.
        return [*trace.entries, *map(_address, chain(policy.parameters(), policy.buffers()))]
    except Exception:  # if it matters, the first real step raises it again
        return None


class _Trace(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.entries: Signature = []
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # a graph has its own memory for these

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = tree_leaves((args, kwargs))
        self.entries += [operation, *map(self._describe, inputs)]
        result = operation(*args, **(kwargs or {}))
        self._made |= _storages(tree_leaves(result)) - _storages(inputs)
        return result

    def _describe(self, value: Any) -> object:
        if not isinstance(value, Tensor):
            return repr(value)
        if value.is_cpu and not value.ndim:  # a kernel takes it by value
            return repr(value.item())
        return value.shape if value.untyped_storage() in self._made else _address(value)


def _storages(values: list[Any]) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in values if isinstance(value, Tensor)}


def _address(tensor: Tensor) -> object:
    return weakref.ref(tensor.untyped_storage()), tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
