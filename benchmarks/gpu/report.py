"""Writes the report as Markdown."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import median
from typing import Any

from benchmarks.common import DEVICE, LIBRARIES
from benchmarks.gpu.shapes import SHAPES
from benchmarks.workloads import Result
from trunkline._util.notices import printable
from trunkline.train.meter import PHASES
from trunkline.types import GAP, STOPPING_GAP

NONE = "–"


class Status(StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"  # fully or partly, because this machine lacks something
    FAILED = "failed"
    LEFT_OUT = "left out"
    RUNNING = "running"
    WAITING = "not started"


@dataclass(frozen=True)
class Outcome:
    status: Status
    note: str = ""
    seconds: float = 0.0
    value: Any = None  # what the part returned
    log: str = ""


def verdict(outcomes: dict[str, Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes.values())
    return "Parts: " + ", ".join(f"{counts[status]} {status}" for status in Status if counts[status]) + "."


def page(facts: dict[str, str], outcomes: dict[str, Outcome], small: bool, seconds: float) -> str:
    results = {name: outcome.value for name, outcome in outcomes.items() if isinstance(outcome.value, Result)}
    ours = {name.removesuffix(" trunkline"): result for name, result in results.items() if name.endswith(" trunkline")}
    sections = [
        f"# trunkline on {'a GPU' if DEVICE.type == 'cuda' else 'the CPU'}",
        f"**{verdict(outcomes)}** Written after {seconds:.0f} s.",
        *(["This is the small form. Its models are tiny, so its times say nothing of real ones."] if small else []),
        _table(["", ""], facts.items()),
        "## Parts",
        _table(["Part", "Outcome", "Time", "Note"], (_part(name, one, small) for name, one in outcomes.items())),
        "## Steady steps",
        "A time is the median of the steps after the first, and the ratio is TRL's time over ours. Peak memory is the "
        + ("most that torch had allocated." if DEVICE.type == "cuda" else "process's peak resident size."),
        _table(
            ["Workload", "trunkline", "TRL", "Ratio", "Our phases", "Our peak", "Planned", "TRL's peak"],
            _steady(results),
        ),
        "## Warm-up and work",
        "Setup is loading and probing. What the first step takes beyond a steady one is compilation, graph capture and "
        "allocation. Compiled kernels are kept on disk, for later parts and later runs. The libraries should agree on "
        "the trained weights and a step's tokens. For `sft` and `dpo`, which draw nothing, they should also agree on "
        "the first step's loss and gradient norm, up to rounding.",
        _table(
            [
                "Part",
                "Setup",
                "Each step",
                "Device batch",
                "Checkpointing",
                "Trained",
                "Tokens",
                "Loss",
                "Gradient norm",
            ],
            (_work(name, result) for name, result in results.items()),
        ),
        "## Paths and the sampler-trainer gap",
        "Calls are counted during training. The gap is between the log-probs of sampler and trainer, in nats a token.",
        _table(
            [
                "Workload",
                "Batches",
                "Sampler",
                "FlexAttention",
                "CUDA graphs",
                "Mean gap",
                "Largest gap",
                "Mean's limit",
            ],
            (_paths(name, result) for name, result in ours.items()),
        ),
        *_blocks("Errors and skipped tests", {name: outcome.log for name, outcome in outcomes.items()}),
        *_blocks("What trunkline said", {name: "\n".join(result.paths.notices) for name, result in ours.items()}),
    ]
    return "\n\n".join(sections) + "\n"


def _part(name: str, outcome: Outcome, small: bool) -> list[str]:
    note, (shape, *rest) = outcome.note, name.split()
    if rest == ["model"] and outcome.value:
        note = (
            f"{outcome.value:,} random weights, {'a tiny form' if small else 'in the shape'} of {SHAPES[shape].like}."
        )
    if "dpo" in rest and outcome.value and not outcome.value.settings.keeps_reference:
        note = f"{note} The card is small, so the reference was scored before the first step.".strip()
    return [name, outcome.status, f"{outcome.seconds:.0f} s" if outcome.seconds else NONE, note]


def _steady(results: dict[str, Result]) -> Iterable[list[str]]:
    for workload in dict.fromkeys(name.rpartition(" ")[0] for name in results):
        ours, theirs = both = [results.get(f"{workload} {library}") for library in LIBRARIES]
        yield [
            workload,
            *(f"{_steady_seconds(result):.3f} s" if result else NONE for result in both),
            f"{_steady_seconds(theirs) / _steady_seconds(ours):.2f}×" if ours and theirs else NONE,
            _phases(ours) if ours else NONE,
            *([f"{ours.peak_gb:.1f} GB", f"{ours.paths.planned_gb:.1f} GB"] if ours else [NONE] * 2),
            f"{theirs.peak_gb:.1f} GB" if theirs else NONE,
        ]


def _steady_seconds(result: Result) -> float:
    return median(result.step_seconds[1:])


def _phases(result: Result) -> str:
    times = {phase: median(step[f"time/{phase}"] for step in result.history[1:]) for phase in PHASES}
    return ", ".join(f"{phase} {seconds:.3f} s" for phase, seconds in times.items() if seconds >= 5e-4)


def _work(name: str, result: Result) -> list[str]:
    settings, norms = result.settings, [step.get("grad_norm", math.nan) for step in result.history]
    overflows = sum(not math.isfinite(norm) for norm in norms)  # fp16's loss scaling then skips the optimizer
    return [
        name,
        f"{result.setup_seconds:.1f} s",
        ", ".join(f"{seconds:.2f}" for seconds in result.step_seconds) + " s",
        str(settings.device_batch),
        "on" if result.paths.run_config.get("gradient_checkpointing", settings.checkpointing) else "off",
        f"{result.trained_weights:,}",
        f"{result.tokens:,.0f}",
        f"{result.history[0]['loss']:.4f}",
        f"{norms[0]:.4g}" + (f" (not finite in {overflows} of {len(norms)} steps)" if overflows else ""),
    ]


def _paths(name: str, result: Result) -> list[str]:
    config, calls = result.paths.run_config, result.paths.calls
    cells = [name, config["layout"], config.get("sampler", NONE), f"{calls['flex']} calls" if calls["flex"] else "no"]
    if "sampler" not in config:
        return [*cells, *[NONE] * 4]
    return [
        *cells,
        f"{calls['captures']} captured, {calls['replays']} replays" if calls["replays"] else "no",
        f"{result.logged[f'{GAP}/mean']:.1e}",
        f"{max(step[f'{GAP}/max'] for step in result.history):.1e}",
        f"{STOPPING_GAP[config['dtype']]:.1e}",
    ]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def _cell(text: str) -> str:
    return " ".join(printable(text).split()).replace("|", r"\|").replace("<", r"\<")


def _blocks(title: str, texts: dict[str, str]) -> list[str]:
    blocks = [f"### {name}\n\n{textwrap.indent(printable(text), '    ')}" for name, text in texts.items() if text]
    return [f"## {title}", *blocks] if blocks else []
