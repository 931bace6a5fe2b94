"""Estimates from a table of scores, with a row for each prompt. NaN marks a score that is missing."""

from dataclasses import dataclass
from math import comb

import numpy as np

from trunkline.types import Floats

DRAWS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Estimate:
    mean: float | None  # None if no prompt has a value
    low: float | None  # None with fewer than two
    high: float | None
    prompts: int  # that have a value


@dataclass(frozen=True)
class Bootstrap:
    """Efron's percentile interval. It resamples prompts, since the completions of one prompt are not independent."""

    confidence: float = 0.95
    resamples: int = 10_000
    seed: int = 0

    def __call__(self, values: Floats) -> Estimate:
        """The mean of `values`, [prompts]."""
        values = values[~np.isnan(values)]
        count = len(values)
        if count < 2:
            return Estimate(float(values[0]) if count else None, None, None, count)
        generator, block = np.random.default_rng(self.seed), max(DRAWS_AT_ONCE // count, 1)
        sizes = [min(block, self.resamples - start) for start in range(0, self.resamples, block)]
        means = np.concatenate([values[generator.integers(count, size=(size, count))].mean(1) for size in sizes])
        low, high = np.quantile(means, [(1 - self.confidence) / 2, (1 + self.confidence) / 2])
        return Estimate(float(values.mean()), float(low), float(high), count)


def prompt_means(scores: Floats) -> Floats:
    """[prompts, completions] to [prompts], NaN for a prompt with no score."""
    counts = (~np.isnan(scores)).sum(1)
    return np.where(counts > 0, np.nansum(scores, 1) / np.maximum(counts, 1), np.nan)


def pass_at(k: int, scores: Floats, threshold: float) -> Floats:
    """For each prompt, the chance that k of its n scored completions hold one of the c that pass.

    That is 1 - C(n - c, k) / C(n, k), the unbiased estimator of Chen et al. (2021, eq. 1), and NaN where n < k.
    """
    scored, passed = (~np.isnan(scores)).sum(1).tolist(), (scores >= threshold).sum(1).tolist()
    pairs = zip(scored, passed, strict=True)
    return np.array([1 - comb(n - c, k) / comb(n, k) if n >= k else np.nan for n, c in pairs])
