"""Records a decoding step as a CUDA graph, and checks whether a recorded step still matches the model.

A CUDA graph runs no Python. It holds only operations, their scalar arguments and the addresses of their tensors. A
step's *signature* is a trace of a small forward pass at that same level. New values in the same tensors leave the
signature unchanged. Anything else changes it: a weight that has moved, a hook, a disabled adapter or another precision.
"""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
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
    """Returns the signature of a decoding step, or None if it cannot be traced. Call it inside `Decoding`."""
    trace = _Trace()

    def attend(query: Tensor, key: Tensor, value: Tensor, spec: LayerSpec) -> Tensor:
        trace.entries.append((replace(spec, sinks=None), key.shape, key.dtype))
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    try:
        with trace:
            ids = torch.zeros(2, dtype=torch.long, device=policy.device)
            hidden = policy.extend(ids, ids, attend)
            logits = policy.head.logits(hidden)
            if hook:
                hook(hidden, logits)
        # A custom kernel can read these tensors without appearing in the trace.
        return [*trace.entries, *map(_address, chain(policy.parameters(), policy.buffers()))]
    except Exception:  # if the error is real, the first decoding step raises it again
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
        """Runs `step` once, and returns a function that repeats its work on the same tensors."""


class Graphs:
    """Creates the recorders of one sampler. After a recording fails, they all return the step unrecorded."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.enabled = device, device.type == "cuda"
        self.pool_bytes = 0  # the memory that the latest recorder's graphs take
        self._probed: set[bool] = set()  # whether autocast was on; the two cases run different code

    def recorder(self) -> Recorder:
        """Returns a recorder whose graphs share one memory pool. The pool is freed with the last of the graphs."""
        # The first graph's pool is used for all. A failed capture frees its pool, which can never be used again.
        pool = None
        self.pool_bytes = 0
        if self.enabled:
            torch.cuda.empty_cache()  # earlier pools cannot be freed during a capture

        def record(step: Step) -> Step:
            nonlocal pool
            if not self.enabled:
                step()
                return step
            with self._on_side_stream():
                step()  # a warm-up run, because lazy initialisation must not be captured
                try:
                    graph = self._capture(step, pool)
                    pool = graph.pool()
                    return graph.replay
                except RuntimeError as error:
                    if not is_out_of_memory(error):  # out of memory means only that this one graph does not fit
                        self.enabled = False
                        notice(f"Decoding without CUDA graphs, because recording a step raised {first_line(error)}.")
            return step

        return record

    def _capture(self, step: Step, pool: "torch.cuda._POOL_HANDLE | None") -> torch.cuda.CUDAGraph:
        # Freeing any graph frees its stream's cuBLAS workspace, although other graphs still write to it. So free a
        # dummy graph now, and the step then allocates a new workspace from its own pool (pytorch/pytorch#193402).
        _captured(torch.empty(1, device=self.device).zero_, None)
        reserved, half = torch.cuda.memory_reserved(self.device), torch.is_autocast_enabled("cuda")
        # The sync guard affects every thread, so use it only for the probe's captures, when no tool is running.
        graph = _captured(step if half in self._probed else _refusing_syncs()(step), pool)
        self.pool_bytes += torch.cuda.memory_reserved(self.device) - reserved
        self._probed.add(half)
        return graph

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """Switches to a side stream, because the default stream cannot be captured."""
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
        gc.disable()  # the collector could free an abandoned trainer's graphs, which would abort the capture
        if collecting:
            stack.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads serve tools and other ranks
        stack.callback(graph.capture_end)
        work()
    return graph


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """Makes torch raise on a sync before the sync reaches the driver, where it would abort the capture."""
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
    """Returns the device's one side stream. It is shared because each stream keeps a cuBLAS workspace and a cache."""
    return torch.cuda.Stream(device)
