"""Per-token policy losses and the KL estimate. All tensors are [targets]."""

import torch
from torch import Tensor


def clipped(ratio: Tensor, advantage: Tensor, low: float, high: float, cap: float | None = None) -> Tensor:
    """PPO's pessimistic bound (Schulman et al., 2017, eq. 7), with INTELLECT-2's `cap` on the unclipped side."""
    unclipped = ratio if cap is None else ratio.clamp(max=cap)
    return -torch.minimum(unclipped * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3: unbiased for KL(policy, reference) on the policy's samples, and never negative."""
    difference = reference_logprobs - logprobs
    return torch.expm1(difference) - difference
