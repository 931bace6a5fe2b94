"""Counts the false rejects and false accepts of `accuracy` and of math-verify, on labelled competition answers."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from math_verify import parse, verify

from trunkline.rewards import accuracy


def by_accuracy(gold: str, reply: str) -> bool:
    return accuracy([reply], [gold]) == [1]


def by_math_verify(gold: str, reply: str) -> bool:
    """Asks math-verify. It finds LaTeX only between dollar signs, so they are added to a gold answer without any."""
    return verify(parse(gold if "$" in gold or r"\[" in gold else f"${gold}$"), parse(reply))


def measure(name: str, accepts: Callable[[str, str], bool], rows: list[dict[str, str]], show: bool) -> None:
    rejected = [row for row in rows if not accepts(row["ground_truth"], rf"\boxed{{{row['fn_output']}}}")]
    accepted = [row for row in rows if accepts(row["ground_truth"], rf"\boxed{{{row['tn_output']}}}")]
    print(f"{name:<12} of {len(rows)} pairs: {len(rejected)} false rejects, {len(accepted)} false accepts")
    if show:
        for verdict, column, errors in (("rejected", "fn_output", rejected), ("accepted", "tn_output", accepted)):
            for row in errors:
                print(f"  {verdict} {row['id']}: {row[column]!r} for {row['ground_truth']!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="HardVerify-Math.json, from github.com/uw-nsl/TinyV")
    parser.add_argument("--ids", nargs="+", default=[], metavar="FIRST-LAST", help="measure only these rows")
    parser.add_argument("--show", action="store_true", help="print each error of `accuracy`")
    arguments = parser.parse_args()
    rows = json.loads(arguments.file.read_bytes())
    if spans := [[int(end) for end in span.split("-")] for span in arguments.ids]:
        rows = [row for row in rows if any(span[0] <= int(row["id"]) <= span[-1] for span in spans)]
    measure("math-verify", by_math_verify, rows, show=False)
    measure("accuracy", by_accuracy, rows, arguments.show)


if __name__ == "__main__":
    main()
