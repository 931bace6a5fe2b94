"""Turns rewards into advantages, in float64.

Rewards and advantages are [groups, size] unless a docstring says otherwise. NaN marks a completion with no score, which
is left out of every statistic.
"""

import numpy as np

from trunkline.types import Floats

STD_EPSILON = 1e-4
# Sums of the same rewards in another order differ by a few units in the last place, and are still a tie.
TIE = 1e-12


def centre(rewards: Floats) -> Floats:
    """Subtracts each group's mean. A tied group gives exact zeros, and so does a missing score."""
    scored = ~np.isnan(rewards)
    values = np.where(scored, rewards, 0.0).astype(np.float64)
    mean = values.sum(-1, keepdims=True) / np.maximum(scored.sum(-1, keepdims=True), 1)
    centred = np.where(scored, values - mean, 0.0)
    tied = np.abs(centred).max(-1, keepdims=True) <= TIE * np.abs(mean)
    return np.where(tied, 0.0, centred)


def spread(rewards: Floats) -> Floats:
    """Returns each group's unbiased standard deviation as [groups, 1]. It is 0 with fewer than two scores."""
    count = (~np.isnan(rewards)).sum(-1, keepdims=True)
    return np.sqrt((centre(rewards) ** 2).sum(-1, keepdims=True) / np.maximum(count - 1, 1))


def group_advantages(rewards: Floats, scale: str | None, epsilon: float = STD_EPSILON) -> Floats:
    """Returns GRPO's advantages (Shao et al., 2024): the centred rewards, divided as `scale` says."""
    return centre(rewards) / divisor(rewards, scale, epsilon)


def leave_one_out(rewards: Floats, scale: str | None) -> Floats:
    """Returns RLOO's advantages (Ahmadian et al., 2024): each reward minus the mean of the others in its group.

    That equals n / (n - 1) times the reward minus the mean of the whole group.
    """
    count = (~np.isnan(rewards)).sum(-1, keepdims=True)
    return group_advantages(rewards, scale) * count / np.maximum(count - 1, 1)


def reinforce_plus_plus(rewards: Floats, scale: str | None) -> Floats:
    """Returns the advantages of REINFORCE++ with a baseline (Hu, 2025), which centres the rewards before scaling."""
    return centre(rewards) / divisor(np.where(np.isnan(rewards), np.nan, centre(rewards)), scale, STD_EPSILON)


def normalise_then_sum(rewards: Floats, weights: Floats, epsilon: float) -> Floats:
    """Returns GDPO's advantages (Liu et al., 2026) for [functions, groups, size] rewards.

    Each reward function is normalised before the weighted sum, so its scale does not matter.
    """
    each = np.stack([group_advantages(one, "group", epsilon) for one in rewards])
    total = np.tensordot(weights, each, 1)
    return standardise(total, np.where(np.isnan(rewards).all(0), np.nan, total), epsilon)


def standardise(advantages: Floats, rewards: Floats, epsilon: float = STD_EPSILON) -> Floats:
    """Divides the advantages by their standard deviation over the whole rollout.

    Each group's mean is already 0. Subtracting the mean again would only add rounding noise to the exact zeros of ties.
    """
    scored = np.where(np.isnan(rewards).reshape(advantages.shape), np.nan, advantages)
    return advantages / divisor(scored, "batch", epsilon)


def divisor(values: Floats, scale: str | None, epsilon: float = STD_EPSILON) -> Floats | float:
    """Returns the standard deviation of each "group" or of the whole "batch", plus `epsilon`. For "none" it is 1."""
    return 1.0 if scale == "none" else spread(values if scale == "group" else values.reshape(1, -1)) + epsilon
