"""Measures a device's memory, and recovers from running out of it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import psutil
import torch

from trunkline._util.notices import warn
from trunkline.errors import OutOfMemoryError, TrunklineError, first_line
from trunkline.tree.batch import Batch

T = TypeVar("T")

CUDA_OVERHEAD = 800 * 10**6  # a guess at the context, the libraries' workspaces and the compiled kernels
CPU_GROWTH = 120 * 10**6  # measured: the libraries' code and buffers, which a process takes on as it starts to train

# Only CUDA's caching allocator raises `torch.OutOfMemoryError`. These come in a plain `RuntimeError`.
_ALLOCATION_FAILURES = (
    "MPS backend out of memory",
    "Invalid buffer size",  # MPS: one tensor is larger than Metal's largest buffer
    "CUDA error: out of memory",  # the driver, when it loads a kernel, pins memory or instantiates a graph
    "CUDA driver error: out of memory",
    "HIP error: out of memory",
    "[CUDA]: out of memory",  # Triton
    "_STATUS_ALLOC_FAILED",  # cuBLAS, hipBLAS and cuDNN, which allocate outside torch's cache
    "_DEVICE_ALLOCATION_FAILED",  # cuDNN 9
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",  # Windows
)


@dataclass(frozen=True)
class Hardware:
    """The memory of one rank's device before any weights are on it. Sizes are in bytes."""

    kind: str  # as `torch.device.type`
    free: int
    overhead: int  # what the process itself holds there
    total: int  # including what other programs hold

    @classmethod
    def of(cls, device: torch.device, loaded: int = 0) -> "Hardware":
        """Measures a device of this machine, on which the run has `loaded` some of its weights already."""
        free = free_bytes(device) + loaded
        if device.type == "cuda":
            total = torch.cuda.mem_get_info(device)[1]
            overhead = min(CUDA_OVERHEAD, max(0, total - free))
        elif device.type == "mps":
            overhead, total = 0, torch.mps.recommended_max_memory()
        else:
            overhead = max(0, psutil.Process().memory_info().rss - loaded) + CPU_GROWTH
            free, total = free - CPU_GROWTH, psutil.virtual_memory().total
        return cls(device.type, free, overhead, total)

    @classmethod
    def gpu(cls, total: int) -> "Hardware":
        """Describes a CUDA card that the run would have to itself."""
        return cls("cuda", total - CUDA_OVERHEAD, CUDA_OVERHEAD, total)

    @property
    def capacity(self) -> int:
        return self.overhead + self.free


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return int(psutil.virtual_memory().available)


class Holder(Protocol):
    """An object that keeps spare memory, such as a cache, and can give it up when memory runs out."""

    def release(self) -> bool:
        """Frees the spare memory and stops keeping any. Returns whether there was any to free."""


holders: WeakSet[Holder] = WeakSet()


def release_spare() -> bool:
    """Frees all spare memory. Returns whether there was any, in which case the failed work is worth repeating."""
    freed = [holder.release() for holder in holders]
    return any(freed)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` reports a failed allocation, on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _ALLOCATION_FAILURES)


def within_memory(
    policy: Any,
    plan: Callable[[], list[Batch]],
    work: Callable[[list[Batch]], T],
    undo: Callable[[], None] | None = None,
) -> T:
    """Runs `work` on the batches that `plan` makes, and retries with smaller batches if memory runs out.

    The policy's token budget is halved until the batches fit, and keeps its new value. `undo` runs before each retry.
    """
    budget, batches = policy.budget, plan()
    while True:
        try:
            result = work(batches)
            break
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if undo:  # outside the handler, because the traceback holds the activations
            undo()
        freed = release_spare()
        release_memory()
        if freed:
            continue
        failed = batches
        while len(batches) <= len(failed) and policy.budget > 1:
            policy.budget //= 2
            batches = plan()
        if len(batches) <= len(failed):
            policy.budget = budget
            raise OutOfMemoryError(
                f"Out of memory, although each micro-batch held only one sample or pair, of up to "
                f"{max((batch.size for batch in failed), default=0)} tokens. Try gradient_checkpointing=True, shorter "
                "samples (max_length or max_completion_length), a LoRA adapter, or sharding with fsdp or deepspeed."
            )
    if policy.budget < budget:
        policy.inference_policy.budget = policy.budget
        warn(f"Out of memory, so max_tokens_per_microbatch goes from {budget} to {policy.budget}.")
    return result


def release_memory() -> None:
    """Frees unreachable tensors, and gives the accelerator's cached blocks back to its driver."""
    gc.collect()
    torch.cuda.empty_cache()  # which does nothing until CUDA is in use
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


@contextmanager
def room_for(what: str) -> Iterator[None]:
    """Reports a failed allocation while `what` is loaded or probed. It also serves as a decorator."""
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) or isinstance(error, OutOfMemoryError)):
            raise
        detail = "" if isinstance(error, OutOfMemoryError) else f" ({first_line(error)})"
        raise TrunklineError(
            f"Out of memory while loading {what}{detail}. Free the device, or try load_in_4bit or a "
            "smaller model. For a training run, `trunkline check` shows the memory that it needs, and what to change."
        ) from error
