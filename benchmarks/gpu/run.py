"""Runs each part in a process of its own under the time limit, and writes the report again after each."""

import sys
import tempfile
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from benchmarks.common import GRACE, OutOfMemory, OutOfTime, ProcessError, apart
from benchmarks.gpu import machine, report
from benchmarks.gpu.parts import Part, Tests, all_parts, chosen
from benchmarks.gpu.report import Outcome, Status

SHORTEST = 10  # seconds. If less time is left, no part is started
LOG_LINES = 150  # a stack from faulthandler has up to 100 lines, and its first line matters most


def run(options: Namespace, start: float) -> int:
    """Returns the exit status. `start` is when the time limit began."""
    limit = 60 * options.minutes
    precision = options.precision or machine.precision()
    with tempfile.TemporaryDirectory(prefix="trunkline-gpu-") as scratch:
        parts = all_parts(Path(scratch), options.small, precision, machine.total_bytes())
        words = {word for part in parts for word in part.name.split()}
        if unknown := set(options.parts) - words:
            print(
                f"No part is named {', '.join(unknown)}. Their words are {', '.join(sorted(words))}.", file=sys.stderr
            )
            return 2
        parts = chosen(parts, options.parts)
        facts = machine.facts() | {"Precision": precision, "Time limit": f"{limit:.0f} s"}
        outcomes = {part.name: Outcome(Status.WAITING) for part in parts}

        def write() -> None:
            page = report.page(facts, outcomes, options.small, time.monotonic() - start)
            options.report.parent.mkdir(parents=True, exist_ok=True)
            options.report.write_text(page, encoding="utf-8")

        write()
        method = _start_method(Path(scratch) / "fork.log")
        facts["Processes"] = "forked after the imports" if method == "forkserver" else "each imports for itself"
        for part in parts:
            outcomes[part.name] = Outcome(Status.RUNNING)
            write()
            left = start + limit - 2 * GRACE - time.monotonic()
            log = Path(scratch) / f"{part.name}.log"
            outcome = _obstacle(part, outcomes, left) or _run_part(part, part.share * limit, left, log, method)
            outcomes[part.name] = outcome
            print(f"{part.name}: {outcome.status}, {outcome.seconds:.0f} s. {outcome.note}".strip(), flush=True)
        write()
    print(f"{report.verdict(outcomes)} The report is {options.report}.")
    return int(any(outcome.status in (Status.FAILED, Status.LEFT_OUT) for outcome in outcomes.values()))


def _start_method(log: Path) -> str:
    """Chooses how to start processes. Forking saves 5 to 15 s of imports, but fails if an import has started CUDA."""
    try:
        apart(machine.use_device, seconds=30, log=log, start_method="forkserver")
    except (ProcessError, OSError, EOFError):
        return "spawn"
    return "forkserver"


def _obstacle(part: Part, outcomes: dict[str, Outcome], seconds_left: float) -> Outcome | None:
    if part.skip:
        return Outcome(Status.SKIPPED, part.skip)
    if seconds_left < SHORTEST:
        return Outcome(Status.LEFT_OUT, "The time limit left no room for it.")
    if part.needs and outcomes[part.needs].status != Status.PASSED:
        return Outcome(Status.LEFT_OUT, f"It needs the {part.needs}.")
    return None


def _run_part(part: Part, share: float, left: float, log: Path, method: str) -> Outcome:
    """Runs one part. It may take `share` seconds, and `left` seconds of the time limit remain."""
    start, seconds = time.monotonic(), min(share, left)
    for number, attempt in enumerate(part.attempts, 1):
        log.write_text("")
        try:
            value = apart(attempt, seconds=max(0, start + seconds - time.monotonic()), log=log, start_method=method)
        except ProcessError as error:
            if isinstance(error, OutOfMemory) and number < len(part.attempts):
                continue
            printed = log.read_text(encoding="utf-8", errors="replace").splitlines()
            outcome = Outcome(Status.FAILED, str(error), log="\n".join(printed[-LOG_LINES:]))
            if isinstance(error, OutOfTime) and left < share:
                outcome = replace(outcome, status=Status.LEFT_OUT, note="The time limit cut it short.")
        else:
            outcome = _of_tests(value) if isinstance(value, Tests) else Outcome(Status.PASSED, value=value)
        break
    retried = f"This was attempt {number}, after running out of memory. " if number > 1 else ""
    return replace(outcome, note=(retried + outcome.note).strip(), seconds=time.monotonic() - start)


def _of_tests(tests: Tests) -> Outcome:
    status = Status.FAILED if tests.failed else Status.SKIPPED if tests.skipped else Status.PASSED
    note = f"{len(tests.passed)} passed, {len(tests.failed)} failed, {len(tests.skipped)} skipped."
    lines = [f"{name} failed:\n{why}\n" for name, why in tests.failed.items()]
    lines += [f"{name}: {why}" for name, why in tests.skipped.items()]
    return Outcome(status, note, log="\n".join(lines))
