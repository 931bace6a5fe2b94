"""Records a decoding step as a CUDA graph, and tells whether a recorded step still computes what the model does.

A CUDA graph holds operations, their numbers and the addresses of their tensors, and runs no Python. So a small forward
is traced at that same level. New values in the same tensors leave the trace as it was. Anything else changes it:
a weight that has moved, a hook, an adapter that is switched off, another precision.
"""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trunkline._util.notices import notice
from trunkline.errors import first_line
from trunkline.model.memory import is_out_of_memory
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


Step = Callable[[], None]


class Recorder(Protocol):
    def __call__(self, step: Step) -> Step:
        """Runs `step` once, and returns what repeats its work on the same tensors."""


class Graphs:
    """Makes the recorders of one sampler. After a failure to record, they all give the step back as it is."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.enabled = device, device.type == "cuda"
        self.pool_bytes = 0  # that the latest recorder's graphs take
        self._probed: set[bool] = set()  # with and without autocast, which take different code

    def recorder(self) -> Recorder:
        """What it records shares one pool of memory, which is freed with the last of them."""
        pool = None  # that of the first graph. A failed capture frees its pool, which can never be used again.
        self.pool_bytes = 0
        if self.enabled:
            torch.cuda.empty_cache()  # earlier pools cannot be given back during a capture

        def record(step: Step) -> Step:
            nonlocal pool
            if not self.enabled:
                step()
                return step
            with self._aside():
                step()  # whatever is set up on first use must not be captured
                try:
                    graph = self._capture(step, pool)
                    pool = graph.pool()
                    return graph.replay
                except RuntimeError as error:
                    if not is_out_of_memory(error):  # which would only mean that this one graph does not fit
                        self.enabled = False
                        notice(f"Decoding without CUDA graphs, because recording a step raised {first_line(error)}.")
            return step

        return record

    def _capture(self, step: Step, pool: "torch.cuda._POOL_HANDLE | None") -> torch.cuda.CUDAGraph:
        # Freeing any graph frees its stream's cuBLAS workspace, although other graphs still write to it. So one is
        # freed now, and the step then takes a new workspace from its own pool (pytorch/pytorch#193402).
        _captured(torch.empty(1, device=self.device).zero_, None)
        reserved, half = torch.cuda.memory_reserved(self.device), torch.is_autocast_enabled("cuda")
        # The guard acts on every thread, so it serves the probe's captures alone, when no tool is running.
        graph = _captured(step if half in self._probed else _refusing_syncs()(step), pool)
        self.pool_bytes += torch.cuda.memory_reserved(self.device) - reserved
        self._probed.add(half)
        return graph

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """The default stream cannot be captured."""
        main, side = torch.cuda.current_stream(self.device), _side_stream(self.device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            main.wait_stream(side)


def _captured(work: Callable[[], object], pool: "torch.cuda._POOL_HANDLE | None") -> torch.cuda.CUDAGraph:
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    with ExitStack() as stack:
        gc.disable()  # the collector could free an abandoned trainer's graphs, which would break the capture off
        if collecting:
            stack.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads serve tools and other ranks
        stack.callback(graph.capture_end)
        work()
    return graph


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """torch then raises before a sync reaches the driver, where it would break the capture off."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since each stream keeps a cuBLAS workspace and a cache of memory."""
    return torch.cuda.Stream(device)
