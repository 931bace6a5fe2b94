"""Copies arrays between the host and the device with as few synchronisations as possible.

A plain `.to(device)` waits for all queued kernels, and the GPU is then idle until the host has queued more.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trunkline.types import Ints


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copies an array to `device`. On CUDA the copy is asynchronous, and torch keeps the pinned source alive."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def indices_to_device(arrays: Sequence[Ints], device: torch.device) -> tuple[Tensor, ...]:
    """Copies several flat integer arrays to `device` in one transfer."""
    return to_device(np.concatenate(arrays), device).split([len(array) for array in arrays])


def to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Copies fp32 tensors of any shapes from one device to the host, with one transfer and one synchronisation."""
    if not tensors:
        return []
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]
