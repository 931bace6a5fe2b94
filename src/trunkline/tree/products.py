"""The product of half-precision queries and keys, kept in fp32.

Real models have attention scores near 60, where bf16 steps by 0.25, and a step moves a weight by a quarter. Fused
attention kernels never round their scores, and attention that is made of matrix products must not either.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns [..., M, K] `left` @ [..., K, N] `right` in fp32, under autocast too. The operands share one dtype."""
    with torch.autocast(left.device.type, enabled=False):
        if left.dtype == torch.float32:
            return left @ right
        batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left, right = (side.expand(*batch, -1, -1).flatten(0, -3) for side in (left, right))
        return _HalfProduct.apply(left, right).unflatten(0, batch)


class _HalfProduct(torch.autograd.Function):
    """A `bmm` with an fp32 result. Its gradients are half-precision products, as in fused attention."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        if _writes_fp32(left.device, left.dtype):
            return torch.bmm(left, right, out_dtype=torch.float32)
        return torch.bmm(left.float(), right.float())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        grad = grad.to(left.dtype)
        return grad @ right.mT, left.mT @ grad


@cache
def _writes_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `bmm` takes `out_dtype` here, which spares a copy of the keys. The CPU and MPS have no such kernel."""
    ones = torch.ones(2, 8, 8, device=device, dtype=dtype)
    try:
        torch.bmm(ones, ones, out_dtype=torch.float32)
    except RuntimeError:
        return False
    return True
