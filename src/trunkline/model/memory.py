"""Going on with smaller micro-batches after the device has run out of memory."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from trunkline.errors import TrunklineError
from trunkline.notices import warn
from trunkline.tree.batch import Batch

T = TypeVar("T")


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
        except torch.OutOfMemoryError:
            pass  # its traceback holds the activations until this block is left
        if undo:
            undo()
        release_memory()
        failed = batches
        while len(batches) <= len(failed) and policy.budget > 1:
            policy.budget //= 2
            batches = plan()
        if len(batches) <= len(failed):
            policy.budget = budget
            raise TrunklineError(
                f"Out of memory, although each micro-batch held only one sample or pair, of up to "
                f"{max((batch.size for batch in failed), default=0)} tokens. Try gradient_checkpointing=True, shorter "
                "samples (max_length or max_completion_length), a LoRA adapter, or sharding with fsdp or deepspeed."
            )
    if policy.budget < budget:
        policy.reader.budget = policy.budget
        warn(f"Out of memory, so max_tokens_per_microbatch goes from {budget} to {policy.budget}.")
    return result


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
