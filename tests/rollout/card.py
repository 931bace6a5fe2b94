"""The simulated GPU, with the two kernels that CUDA has and the CPU lacks."""

from contextlib import contextmanager

import torch

from tests.device.simulated import simulated


def _bmm(left, right, out_dtype):
    return torch.bmm(left.to(out_dtype), right.to(out_dtype))


def _rms_norm(x, shape, weight, epsilon):
    scale = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x * scale * (1 if weight is None else weight), scale


@contextmanager
def card(**options):
    with torch.library._scoped_library("aten", "IMPL") as library, simulated(**options) as device:
        library.impl("bmm.dtype", _bmm, "CPU")
        library.impl("_fused_rms_norm", _rms_norm, "CPU")
        yield device
