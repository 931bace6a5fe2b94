"""Describes a problem in a run, and provides the statistics that tell a real change in a metric from noise.

Each check looks at the run's current state, so a problem that has passed is not reported. docs/report.md lists the
thresholds.
"""

from dataclasses import dataclass

import numpy as np

from trunkline.report.completions import Selection
from trunkline.report.records import Run, Series

FAILED = "The run failed"
KILLED = "The run was killed"
MIN_WINDOW, MAX_WINDOW = 5, 200
MIN_TREND = 20  # the number of points that are needed before a trend is judged
# The standard errors by which a change must exceed noise. The bar is high because a page is rebuilt many times, and
# picks the best of many windows.
SIGNIFICANCE = 4.0


@dataclass(frozen=True)
class Trouble:
    """A problem that was found in a run, with the evidence for it and what to try."""

    title: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} {self.advice}"


def failure(run: Run) -> list[Trouble]:
    """Returns the problem of a run that failed or was killed, and otherwise an empty list."""
    if run.was_killed:
        sign = "no process holds its folder" if run.is_claimed is False else "it has written nothing for a long time"
        evidence = (
            f"It recorded no end after step {run.step:,}, and {sign}. "
            "A copy of a run that is still training looks the same."
        )
        advice = "Check whether the job hit a time or memory limit, then set resume_from_checkpoint."
        return [Trouble(KILLED, evidence, advice)]
    if run.ended.get("how") != "failed":
        return []
    evidence = f"It stopped after step {run.step:,}, with: {run.ended.get('error')}"
    return [Trouble(FAILED, evidence, "Fix the cause, then set resume_from_checkpoint.")]


def with_value(run: Run, option: str) -> str:
    """Returns an option's name, with its value in the run if that is a number: "beta (now 0.04)"."""
    value = run.options.get(option)
    return f"{option} (now {value:g})" if isinstance(value, int | float) else option


def looks_solved(run: Run, selection: Selection, level: float) -> bool:
    """Returns whether a mean reward of `level` is near the maximum, which is taken to be the best reward seen."""
    reward = run["reward"]
    lowest = reward.values.min()
    highest = max([reward.values.max(), *selection.rewards])
    is_near_one = 0.85 <= level <= highest + 1e-6 <= 1.001
    return bool(is_near_one or (has_risen(reward) and level >= highest - (highest - lowest) / 4))


@dataclass(frozen=True)
class Window:
    """A run of consecutive points of a series, from step `first` to step `last`."""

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
    """Returns the window size for a series: a tenth of its points, between `least` and MAX_WINDOW."""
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
    """Returns the window with the highest mean, or the lowest if `sign` is -1."""
    return window(series, int(np.convolve(sign * series.values, np.ones(size), "valid").argmax()), size)


def noise(values: np.ndarray) -> float:
    """Estimates the standard deviation around a smooth trend, from second differences (six times the variance)."""
    return float(np.sqrt(np.mean(np.diff(values, 2) ** 2) / 6)) if len(values) > 2 else np.inf


def rise(before: np.ndarray, after: np.ndarray, scatter: float, standard_errors: float = SIGNIFICANCE) -> bool:
    """Returns whether the mean of `after` exceeds that of `before` by more than noise of size `scatter` explains."""
    if not len(before) or not len(after):
        return False
    return bool(
        after.mean() - before.mean() > standard_errors * scatter * np.sqrt(1 / len(before) + 1 / len(after)) + 1e-9
    )


def has_risen(series: Series) -> bool:
    """Returns whether the latest window is clearly above the first window, or above the first two points.

    The first two points are tried as well because an easy task is learned within a few steps.
    """
    if len(series) < 2 * MIN_WINDOW:
        return False
    now, scatter = recent(series).values, noise(series.values)
    return any(rise(before, now, scatter, 3) for before in (early(series).values, series.values[:2]))
