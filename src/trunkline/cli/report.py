"""`trunkline report` writes the HTML report of one run, or a comparison of several runs."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from trunkline._util.files import REPORT
from trunkline._util.notices import notice, warn
from trunkline.errors import TrunklineError, first_line

COMPARISON, STEPS = "comparison.html", "steps.html"


def run(argv: Sequence[str], summary: str) -> None:
    parser = argparse.ArgumentParser(prog="trunkline report", description=summary, allow_abbrev=False)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="A run's output_dir, or a checkpoint in it.")
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        metavar="FILE",
        help=f"The HTML file to write. The default is {REPORT} in the run's folder, ./{COMPARISON} for several runs, "
        f"or ./{STEPS} with --steps.",
    )
    parser.add_argument(
        "--steps",
        nargs="+",
        default=[],
        metavar="STEP",
        help="Show every completion of these steps in full, as in --steps 40 100-110. By default the page shows as "
        "many steps as fit in a few megabytes, spread from the first to the last.",
    )
    options = parser.parse_args(argv)
    steps = [_span(part) for word in options.steps for part in word.split(",") if part]

    from trunkline._util.output_lock import is_claimed
    from trunkline.report.page import write_report
    from trunkline.report.records import find_run

    try:
        folders = list({folder.resolve(): folder for folder in map(find_run, options.runs)}.values())
        target = _target(options.output or (Path(STEPS) if steps else None), folders)
        problems = write_report(folders, target, steps, is_claimed)
    except OSError as error:
        raise TrunklineError(
            f"Cannot make the report ({first_line(error)}). If the folder is read-only, choose another with --output."
        ) from error
    for problem in problems:
        warn(str(problem))
    notice(f"The report is {target}.")


def _span(word: str) -> range:
    match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", word)
    span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not span:
        raise TrunklineError(
            f"--steps takes steps and ranges, as in 40 100-110, but got {word!r}. Put the runs before --steps."
        )
    return span


def _target(output: Path | None, folders: Sequence[Path]) -> Path:
    name = REPORT if len(folders) == 1 else COMPARISON
    if output is None:
        return folders[0] / name if len(folders) == 1 else Path(name)
    if output.is_dir():
        return output / name
    if output.suffix.lower() not in (".html", ".htm"):  # so that a typo cannot overwrite a run's records
        raise TrunklineError(f"--output {output} is neither a folder nor a name that ends in .html.")
    output.parent.mkdir(parents=True, exist_ok=True)
    return output
