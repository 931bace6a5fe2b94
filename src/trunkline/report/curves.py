"""Which charts a page has, and the points behind them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trunkline._util.notices import printable
from trunkline.report.records import Run, Series
from trunkline.types import GAP

POINTS = 500  # a longer series is cut into this many stretches
PAGE_POINTS = 75_000  # with very many metrics or runs, each gets fewer
PHASES = tuple(f"time/{phase}" for phase in ("sample", "reward", "reference", "update"))


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    metrics: dict[str, str]  # name -> its label in the legend
    stacked: bool = False


def _one(title: str, note: str, metric: str) -> Chart:
    return Chart(title, note, {metric: ""})


def _headlines(runs: Sequence[Run]) -> list[Chart]:
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    functions = {f"rewards/{name}/mean": name for run in runs for name in run.by_function("mean")}
    alone = len(functions) == 1 and all(
        np.array_equal(run["reward"].values, run[min(functions)].values) for run in runs
    )
    online, loss = any(run.samples for run in runs), _one("Loss", "", "loss")
    is_tuning = not online or "pool_size" in names
    return [
        _one("Reward", min(functions.values()) if alone else "weighted total", "reward"),
        *([loss] if not online else []),
        Chart("Reward by function", "before weights", {} if alone else functions),
        _one("Preference accuracy", "of pairs", "rewards/accuracies"),
        _one("Accuracy", "of pairs", "accuracy"),
        _one("Reward margin", "chosen less rejected", "rewards/margins"),
        _one("Margin", "chosen less rejected", "margin"),
        Chart("Implicit rewards", "", {"rewards/chosen": "chosen", "rewards/rejected": "rejected"}),
        Chart("Scores in the pool", "", {"scores_mean": "all", "scores_selected_mean": "kept"}),
        _one("Tied groups", "share with no signal", "frac_reward_zero_std"),
        _one("Entropy", "nats a token", "entropy"),
        _one("KL from the reference", "nats a token" if online else "KTO's baseline", "kl"),
        _one("KL of a completion", "nats", "policy/kl"),
        Chart("Completion length", "tokens", {"completions/mean_length": "mean", "completions/max_length": "longest"}),
        _one("Completions cut off", "share", "completions/clipped_ratio"),
        *([loss] if online else []),
        Chart("Loss by term", "", {f"losses/{term}_loss": term for term in ("policy", "value")}),
        Chart("ILQL's losses", "", {f"losses/loss_{term}": term for term in ("q", "v", "cql", "awac")}),
        *([_one("Token accuracy", "", "mean_token_accuracy")] if is_tuning else []),
        Chart("Turns and tool calls", "an episode", {"num_turns": "turns", "tools/call_frequency": "calls"}),
        _one("Gradient norm", "before clipping", "grad_norm"),
        _one("Sampler drift", "mean gap in log-probs", f"{GAP}/mean"),
        _one("Learning rate", "", "learning_rate"),
        _one("Speed", "tokens a second", "perf/tokens_per_second"),
        Chart("Time split", "seconds a step", {name: name.removeprefix("time/") for name in PHASES}, stacked=True),
    ]


def charts(runs: Sequence[Run], names: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    """The main charts, and one for each other metric. An evaluation is drawn with the metric that it measures."""
    evaluated, main, shown = [run.evaluated() for run in runs], [], set[str]()

    def drawn(chart: Chart, only: int | None = None) -> dict[str, Any]:
        lines = []
        for at, run in enumerate(runs):
            for colour, (metric, label) in enumerate(chart.metrics.items()):
                sources = {"": metric} | ({} if chart.stacked else evaluated[at].get(metric, {}))
                for mark, (source, name) in enumerate(sources.items()):
                    if name not in run.metrics or only not in (None, at):
                        continue
                    shown.add(name)
                    compared = len(runs) > 1 and only is None
                    words = [names[at] if compared else label, source]
                    line = {"run": at, "metric": printable(name), "colour": at if compared else colour, "mark": mark}
                    lines.append(line | {"label": printable(", ".join(filter(None, words)) or "train")})
        return {
            "title": printable(chart.title),
            "note": printable(chart.note),
            "stacked": chart.stacked,
            "lines": lines,
        }

    for chart in _headlines(runs):
        if len(runs) == 1:
            main.append(drawn(chart))
        elif chart.stacked:
            main += [drawn(chart, at) | {"title": printable(f"{chart.title}: {name}")} for at, name in enumerate(names)]
        else:  # colour tells the runs apart, so each metric needs a chart of its own
            titles = {m: f"{chart.title}: {label}" if label else chart.title for m, label in chart.metrics.items()}
            main += [drawn(_one(title, chart.note, metric)) for metric, title in titles.items()]
    bases = {name: base for found in evaluated for base, sets in found.items() for name in sets.values()}
    rest = {bases.get(name, name) for run in runs for name in run.metrics if name not in shown}
    return {"main": [chart for chart in main if chart["lines"]], "rest": [drawn(_one(m, "", m)) for m in sorted(rest)]}


def points(runs: Sequence[Run]) -> dict[str, Any]:
    """Every metric of every run. Most have the same steps, which are stored once."""
    most = int(np.clip(PAGE_POINTS // max(sum(len(run.metrics) for run in runs), 1), 100, POINTS))
    axes: dict[bytes, tuple[int, dict[str, list[int]]]] = {}

    def packed(series: Series) -> dict[str, Any]:
        count = min(len(series), most)
        starts = np.arange(count) * len(series) // max(count, 1)
        if (key := series.steps.tobytes()) not in axes:
            ends = np.append(starts[1:], len(series))[:count] - 1
            axes[key] = len(axes), {"first": series.steps[starts].tolist(), "last": series.steps[ends].tolist()}
        bad = series.not_finite[:: len(series.not_finite) // most + 1].tolist()
        found = {"axis": axes[key][0], "notFinite": bad, "latest": _rounded(series.values[-1:])}
        if len(series) <= most:
            return found | {"mean": _rounded(series.values)}
        # A stretch keeps its extremes beside its mean, so that no spike is lost.
        mean = np.add.reduceat(series.values, starts) / np.diff(starts, append=len(series))
        low, high = (extreme.reduceat(series.values, starts) for extreme in (np.minimum, np.maximum))
        return found | {"mean": _rounded(mean), "low": _rounded(low), "high": _rounded(high)}

    series = [[[printable(name), packed(one)] for name, one in run.metrics.items()] for run in runs]
    return {"series": series, "axes": [axis for _, axis in axes.values()]}


def _rounded(values: np.ndarray) -> list[float]:
    return [
        int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.5g}") for value in values.tolist()
    ]
