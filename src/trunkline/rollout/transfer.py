"""Integer arrays go to the device together, because each copy from the host waits for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(arrays: Sequence[ArrayLike], device: torch.device) -> tuple[Tensor, ...]:
    """Returns a flat int64 tensor on `device` for each array, by one copy."""
    joined, sizes = _joined(arrays)
    return joined.to(device).split(sizes)


class Inputs:
    """Flat int64 tensors that keep their addresses, as a recorded step needs, and are filled by one copy."""

    def __init__(self, arrays: Sequence[ArrayLike], device: torch.device) -> None:
        joined, sizes = _joined(arrays)
        self._joined = joined.to(device)
        self.tensors = self._joined.split(sizes)

    def load(self, arrays: Sequence[ArrayLike]) -> None:
        """The arrays must have the sizes of the first ones."""
        self._joined.copy_(_joined(arrays)[0])


def padded(values: ArrayLike, size: int, padding: int = 0) -> np.ndarray:
    """Returns `values`, followed by `padding` up to `size`."""
    given = np.asarray(values, dtype=np.int64)
    return np.concatenate([given, np.full(size - len(given), padding)])


def _joined(arrays: Sequence[ArrayLike]) -> tuple[Tensor, list[int]]:
    flat = [np.asarray(array, dtype=np.int64).ravel() for array in arrays]
    return torch.from_numpy(np.concatenate(flat)), [len(array) for array in flat]
