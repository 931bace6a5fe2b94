"""Measures the correctness and the speed of the `accuracy` reward on GSM8K's solutions."""

import argparse
import json
import time
from pathlib import Path

from trunkline.rewards import accuracy


def measure(name: str, completions: list[str], golds: list[str], expected: float) -> bool:
    start = time.perf_counter()
    scores = accuracy(completions=completions, solution=golds)
    rate = len(scores) / (time.perf_counter() - start)
    print(f"{name:<46} {scores.count(expected):>6} of {len(scores)} score {expected:g} {rate:>8,.0f} checks/s")
    return scores.count(expected) == len(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSON Lines whose `answer` ends in '#### number'")
    lines = [line for path in parser.parse_args().files for line in path.read_bytes().splitlines() if line.strip()]
    solutions = [json.loads(line)["answer"] for line in lines]
    workings, _, numbers = map(list, zip(*(solution.rpartition("#### ") for solution in solutions), strict=True))
    changed = [str(int(number.replace(",", "")) + 1) for number in numbers]
    rewritten = [f"{working}#### {number}" for working, number in zip(workings, changed, strict=True)]
    passed = [
        measure("solution against itself", solutions, solutions, 1),
        measure("solution against its number", solutions, numbers, 1),
        measure("number against its solution", numbers, solutions, 1),
        measure("solution against a changed number", solutions, changed, 0),
        measure("solution against a changed solution", solutions, rewritten, 0),
    ]
    # Some worked solutions do not end with their answer, so these two need not be perfect. They test reading prose.
    measure("without the #### line, against its number", workings, numbers, 1)
    measure("without the #### line, against a changed one", workings, changed, 0)
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
