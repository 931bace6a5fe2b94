"""Rewards to advantages, in float64. NaN marks a completion with no score: it stays out of every statistic."""

from typing import Literal

import numpy as np

from trunkline.sample import Floats

STD_EPSILON = 1e-4
# Sums of the same rewards in another order differ by a few units in the last place, and are still a tie.
TIE = 1e-12


def centre(rewards: Floats) -> Floats:
    """Each row of [groups, size] less its mean. A tie gives exact zeros, and so does a missing score."""
    scored = ~np.isnan(rewards)
    values = np.where(scored, rewards, 0.0).astype(np.float64)
    mean = values.sum(-1, keepdims=True) / np.maximum(scored.sum(-1, keepdims=True), 1)
    centred = np.where(scored, values - mean, 0.0)
    tied = np.abs(centred).max(-1, keepdims=True) <= TIE * np.abs(mean)
    return np.where(tied, 0.0, centred)


def spread(rewards: Floats) -> Floats:
    """[groups, 1]: each row's unbiased standard deviation, 0 with fewer than two scores."""
    count = (~np.isnan(rewards)).sum(-1, keepdims=True)
    return np.sqrt((centre(rewards) ** 2).sum(-1, keepdims=True) / np.maximum(count - 1, 1))


def group_advantages(rewards: Floats, scale: Literal["group", "batch", "none"]) -> Floats:
    """GRPO's baseline (Shao et al., 2024), over [groups, size]."""
    if scale == "none":
        return centre(rewards)
    return centre(rewards) / (spread(rewards if scale == "group" else rewards.reshape(1, -1)) + STD_EPSILON)
