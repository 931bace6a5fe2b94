"""Describes what is going wrong in a run, and tells a real change in a noisy metric from chance.

A check looks at the run as it now stands, so trouble that has passed is not named. docs/report.md lists the limits.
"""

from dataclasses import dataclass

import numpy as np

from trunkline.report.completions import Selection
from trunkline.report.records import Run, Series

MIN_WINDOW, MAX_WINDOW = 5, 200
MIN_TREND = 20  # points, before a trend is judged
SURE = 4.0  # standard errors. A page is rebuilt many times, and picks the best of many windows


@dataclass(frozen=True)
class Window:
    """A stretch of a series."""

    first: int
    last: int
    values: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def median(self) -> float:
        return float(np.median(self.values))

    def __str__(self) -> str:
        return f"step {self.first:,}" if self.first == self.last else f"steps {self.first:,} to {self.last:,}"


def width(series: Series, least: int = MIN_WINDOW) -> int:
    """A tenth of the series."""
    return min(max(len(series) // 10, least), MAX_WINDOW, len(series))


def window(series: Series, start: int, size: int) -> Window:
    steps = series.steps[start : start + size]
    return Window(int(steps[0]), int(steps[-1]), series.values[start : start + size])


def early(series: Series) -> Window:
    return window(series, 0, width(series))


def recent(series: Series, least: int = MIN_WINDOW) -> Window:
    size = width(series, least)
    return window(series, len(series) - size, size)


def best(series: Series, size: int, sign: int) -> Window:
    """The stretch with the highest mean, or with a `sign` of -1 the lowest."""
    return window(series, int(np.convolve(sign * series.values, np.ones(size), "valid").argmax()), size)


def noise(values: np.ndarray) -> float:
    """The standard deviation around a smooth trend, from second differences, whose variance is six times as large."""
    return float(np.sqrt(np.mean(np.diff(values, 2) ** 2) / 6)) if len(values) > 2 else np.inf


def rise(before: np.ndarray, after: np.ndarray, scatter: float, sure: float = SURE) -> bool:
    """Whether the mean is higher after than before, by more than values with that `scatter` would be by chance."""
    if not len(before) or not len(after):
        return False
    return bool(after.mean() - before.mean() > sure * scatter * np.sqrt(1 / len(before) + 1 / len(after)) + 1e-9)


def has_risen(series: Series) -> bool:
    """Also from the first two points, since an easy task is learned within a few steps."""
    if len(series) < 2 * MIN_WINDOW:
        return False
    now, scatter = recent(series).values, noise(series.values)
    return any(rise(before, now, scatter, 3) for before in (early(series).values, series.values[:2]))


FAILED, KILLED = "The run failed", "The run was killed"


@dataclass(frozen=True)
class Trouble:
    title: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} {self.advice}"


def failure(run: Run) -> list[Trouble]:
    if run.was_killed:
        sign = "no process holds its folder" if run.is_claimed is False else "it has long written nothing"
        evidence = f"It recorded no end after step {run.step:,}, and {sign}. A copy of a living run looks the same."
        return [Trouble(KILLED, evidence, "Look for a limit of time or memory, then set resume_from_checkpoint.")]
    if run.ended.get("how") != "failed":
        return []
    evidence = f"It stopped after step {run.step:,}, with: {run.ended.get('error')}"
    return [Trouble(FAILED, evidence, "Fix the cause, then set resume_from_checkpoint.")]


def with_value(run: Run, option: str) -> str:
    """An option's name, with its value if the run has one."""
    value = run.options.get(option)
    return f"{option} (now {value:g})" if isinstance(value, int | float) else option


def looks_solved(run: Run, excerpt: Selection, level: float) -> bool:
    """Whether a mean reward of `level` is near full marks. Nothing states those, so the best seen stands for them."""
    reward = run["reward"]
    low, best = reward.values.min(), max([reward.values.max(), *excerpt.rewards])
    return bool(0.85 <= level <= best + 1e-6 <= 1.001 or (has_risen(reward) and level >= best - (best - low) / 4))
