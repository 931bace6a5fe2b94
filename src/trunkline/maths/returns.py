"""What PPO makes of rewards: their scale, the KL controller, and advantages over time. All in float64."""

import math
from dataclasses import dataclass

import numpy as np

from trunkline.types import Floats


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Generalised advantage estimates (Schulman et al., 2016, eq. 16) over one completion's [tokens]. V ends at 0."""
    deltas = rewards + gamma * np.append(values[1:], 0.0) - values
    advantages, later = np.empty(len(deltas)), 0.0
    for at in reversed(range(len(deltas))):
        advantages[at] = later = deltas[at] + gamma * lam * later
    return advantages


def whiten(parts: list[Floats]) -> list[Floats]:
    """To mean 0 and unbiased variance 1, over all the parts together."""
    joined = np.concatenate(parts) if parts else np.zeros(0)
    if len(joined) < 2:
        return parts
    mean, scale = joined.mean(), math.sqrt(joined.var(ddof=1) + 1e-8)
    return [(part - mean) / scale for part in parts]


def adapt_kl(coef: float, kl: float, target: float, samples: int, horizon: int) -> float:
    """Ziegler et al., 2019, section 2.2."""
    return coef * (1 + min(max(kl / target - 1, -0.2), 0.2) * samples / horizon)


@dataclass(frozen=True)
class Moments:
    """Of all the values seen so far, merged as in Chan et al., 1979."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared deviations

    @property
    def std(self) -> float:
        """Exactly 0 for tied values, whose spread would otherwise be rounding noise to divide by."""
        std = math.sqrt(self.squares / max(self.count - 1, 1))
        return std if std > 1e-9 * abs(self.mean) else 0.0

    def including(self, values: Floats) -> "Moments":
        if not len(values):
            return self
        count, shift = self.count + len(values), float(values.mean()) - self.mean
        squares = self.squares + float(values.var()) * len(values) + shift**2 * self.count * len(values) / count
        return Moments(count, self.mean + shift * len(values) / count, squares)
