"""Makes gradient checkpointing on MPS repeat the dropout of the forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def repeating_dropout(device: torch.device) -> Iterator[None]:
    """Must be open for a forward pass and its backward pass.

    `torch.utils.checkpoint` restores a device's random generator only through these two attributes, which `torch.mps`
    lacks. Without them it draws new dropout masks when it recomputes a layer, and the gradient is wrong.
    """
    needed = {"_initialized": True, "device": nullcontext} if device.type == "mps" else {}
    missing = {name: value for name, value in needed.items() if not hasattr(torch.mps, name)}
    vars(torch.mps).update(missing)
    try:
        yield
    finally:
        for name in missing:
            delattr(torch.mps, name)
