"""How much memory a device has."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch

from trunkline.errors import TrunklineError

CUDA_OVERHEAD = 800 * 10**6  # a guess at the context, the libraries' workspaces and the compiled kernels


@dataclass(frozen=True)
class Hardware:
    """One rank's device before any weights are on it. Sizes are in bytes."""

    kind: str  # as `torch.device.type`
    free: int
    overhead: int  # what the process itself holds there
    total: int  # with what other programs hold

    @classmethod
    def of(cls, device: torch.device, loaded: int = 0) -> "Hardware":
        """Measures a device of this machine, on which the run has `loaded` some of its weights already."""
        if device.type == "cuda":
            overhead, total = CUDA_OVERHEAD, torch.cuda.mem_get_info(device)[1]
        elif device.type == "mps":
            overhead, total = 0, torch.mps.recommended_max_memory()
        else:
            overhead, total = max(0, psutil.Process().memory_info().rss - loaded), psutil.virtual_memory().total
        return cls(device.type, free_bytes(device) + loaded, overhead, total)

    @classmethod
    def gpu(cls, total: int) -> "Hardware":
        """Describes a CUDA card that the run would have to itself."""
        return cls("cuda", total - CUDA_OVERHEAD, CUDA_OVERHEAD, total)

    @property
    def capacity(self) -> int:
        return self.overhead + self.free


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def check_precision(device: torch.device, bf16: bool | None) -> None:
    if bf16 and device.type == "cuda" and not has_bf16(device):
        raise TrunklineError("bf16=True, but this GPU has no bfloat16. Use fp16=True, or leave both unset.")


def pick_dtype(model: Any, device: torch.device, bf16: bool | None, fp16: bool) -> torch.dtype:
    """The precision of the computation. Frozen half-precision weights set it, unless an option does."""
    if bf16 or fp16:
        return torch.bfloat16 if bf16 else torch.float16
    for weight in model.parameters():
        if weight.dtype in (torch.bfloat16, torch.float16):
            return weight.dtype
    return torch.bfloat16 if bf16 is None and has_bf16(device) else torch.float32


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return int(psutil.virtual_memory().available)
