"""Recognises an out-of-memory error, and repeats the work in smaller micro-batches."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from trunkline._util.notices import warn
from trunkline.errors import OutOfMemoryError
from trunkline.model.spare import release_spare
from trunkline.tree.batch import Batch

T = TypeVar("T")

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
    """`work` on the batches that `plan` cuts by the policy's budget, which is halved until they fit, and stays so."""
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
        policy.reader.budget = policy.budget
        warn(f"Out of memory, so max_tokens_per_microbatch goes from {budget} to {policy.budget}.")
    return result


def release_memory() -> None:
    """Frees unreachable tensors, and gives the accelerator's cached blocks back to its driver."""
    gc.collect()
    torch.cuda.empty_cache()  # which does nothing until CUDA is in use
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
