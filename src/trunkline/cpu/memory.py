"""Where the kernels' results go."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

LINE, LARGE = 16, 1 << 16  # in floats


def empty(shape: Sequence[int]) -> Tensor:
    """As `torch.empty` in fp32, but through plain malloc.

    torch asks glibc for aligned blocks, and a freed one is then too small for the next request of the same size. The
    holes that this leaves between a micro-batch's activations add about half to its memory.
    """
    if (size := prod(shape)) < LARGE:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    block = np.empty(size + LINE, np.float32)
    start = -block.ctypes.data // 4 % LINE
    return torch.from_numpy(block[start : start + size].reshape(shape))
