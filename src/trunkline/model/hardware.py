"""How much memory a device has."""

from dataclasses import dataclass

import psutil
import torch

CUDA_OVERHEAD = 800 * 10**6  # a guess at the context, the libraries' workspaces and the compiled kernels
CPU_GROWTH = 120 * 10**6  # measured: the libraries' code and buffers, which a process takes on as it starts to train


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
