"""Chooses the completions that fit on the page, and reads those alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trunkline._util.files import COMPLETIONS
from trunkline.report import texts
from trunkline.report.lines import Line, Lines
from trunkline.report.records import Run

PAGE_BYTES = 3_000_000  # for the completions of all runs together
STEP_BYTES = 75_000  # the least that a step gets, so a page has up to 40 steps of a large file
TEXT_CHARACTERS = 6_000  # of one prompt or completion
LATEST_STEPS = 4
COUNTED_BYTES = 1_000_000  # of a step's lines that are left out; the number of any more is estimated


@dataclass
class Step:
    step: int
    groups: list[dict[str, Any]] = field(default_factory=list)
    shown: int = 0
    total: int = 0  # of completions
    estimated: bool = False  # whether `total` is


@dataclass(frozen=True)
class Excerpt:
    steps: list[Step] = field(default_factory=list)
    every_step: bool = True
    chats: bool = False  # whether the prompts are

    @property
    def rollout_size(self) -> float | None:
        return float(np.median([step.total for step in self.steps])) if self.steps else None

    @property
    def rewards(self) -> list[float]:
        shown = (one for step in self.steps for group in step.groups for one in group["completions"])
        return [one["reward"] for one in shown if one["reward"] is not None]


def read_excerpt(run: Run, share: float = 1.0, asked: Sequence[range] = ()) -> Excerpt:
    """Steps from start to end, within a `share` of the page. Or the steps `asked` for, whole at any size."""
    path, room = run.folder / COMPLETIONS, int(PAGE_BYTES * share)
    if not path.exists():
        return Excerpt()
    with path.open("rb") as file:
        lines = Lines(path, file)
        first = next(lines.starting_at(0), None)
        if first is None:
            return Excerpt()
        if asked:
            steps, skipped = _within(lines, sorted(asked, key=lambda span: span.start), None)
        elif lines.size <= room:
            steps, skipped = _within(lines, [range(1 << 62)], TEXT_CHARACTERS)
        else:
            steps, skipped = _spread(lines, run, first[0]["step"], room)
    return Excerpt(steps, not skipped, isinstance(first[0].get("prompt"), list))


def _within(lines: Lines, spans: Sequence[range], characters: int | None) -> tuple[list[Step], bool]:
    """The steps in `spans`, and whether the file has others."""
    steps, offset, skipped = [], 0, False
    for span in spans:
        start = lines.find(span.start, offset)
        skipped, offset = skipped or start > offset, start
        while (step := _step_at(lines, offset)) is not None and step < span.stop:
            read, offset = _read_step(lines, offset, step, None, characters)
            steps.append(read)
    return steps, skipped or _step_at(lines, offset) is not None


def _spread(lines: Lines, run: Run, first: int, room: int) -> tuple[list[Step], bool]:
    """Evenly spaced steps and the latest few, and whether the file has others."""
    count, known = max(room // STEP_BYTES, 2 * LATEST_STEPS), run["completions/mean_length"].steps
    if not len(known):  # with no metrics to name them, the last step is found by doubling
        last = next(last for power in range(64) if _step_at(lines, lines.find(last := first + 2**power)) is None)
        known = np.unique(np.linspace(first, last, 2 * count).astype(int))
    if len(known) > count:
        evenly = np.linspace(0, len(known) - LATEST_STEPS, count - LATEST_STEPS + 1).astype(int)
        known = np.union1d(known[evenly], known[-LATEST_STEPS:])
    steps, offset, skipped = [], 0, False
    for wanted in known.tolist():
        start = lines.find(wanted, offset)
        if (step := _step_at(lines, start)) is not None:
            skipped = skipped or start > offset
            read, offset = _read_step(lines, start, step, room // len(known), TEXT_CHARACTERS)
            steps.append(read)
    return steps, skipped or _step_at(lines, offset) is not None


def _step_at(lines: Lines, offset: int) -> int | None:
    return next((line["step"] for line, _ in lines.starting_at(offset)), None)


def _read_step(lines: Lines, start: int, step: int, room: int | None, characters: int | None) -> tuple[Step, int]:
    """The whole groups that fit in `room` bytes, or else part of the first, and where the step ends."""
    read, end, used = Step(step), start, 0
    for line, line_end, opens in _lines_of(lines, start, step):
        one = texts.completion(line, characters)
        group = _group(line, characters) if opens else None
        used += 0 if room is None else len(texts.script_json([group, one]))
        if room is not None and used > room and read.total:
            if not opens and len(read.groups) > 1:
                read.groups.pop()
            elif not opens:
                read.groups[0]["partial"] = True
            stop = lines.find(step + 1, end)
            counted = min(stop - end, COUNTED_BYTES) or 1
            read.total += round(max(lines.count(end, end + counted), 1) * (stop - end) / counted)
            read.estimated, end = stop - end > counted, stop
            break
        if group:
            read.groups.append(group)
        read.groups[-1]["completions"].append(one)
        read.total, end = read.total + 1, line_end
    read.shown = sum(len(group["completions"]) for group in read.groups)
    return read, end


def _lines_of(lines: Lines, start: int, step: int) -> Iterator[tuple[Line, int, bool]]:
    """Each with its end, and whether it opens a group. One step may hold two rollouts, whose numbers repeat."""
    before = None
    for line, end in lines.starting_at(start):
        if line["step"] != step:
            return
        key = line.get("group"), line.get("prompt"), line.get("discarded")
        yield line, end, key != before
        before = key


def _group(line: Line, characters: int | None) -> dict[str, Any]:
    return {
        "group": texts.label(line.get("group")),
        "row": texts.label(line.get("row")),
        "prompt": texts.turns(line.get("prompt"), characters),
        "discarded": bool(line.get("discarded")),
        "completions": [],
    }
