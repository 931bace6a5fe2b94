"""Measures the time and peak memory of preparing chat rows for SFT, with an empty cache and with a filled one."""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from pathlib import Path

from benchmarks.common import MODEL


def write_rows(path: Path, count: int) -> None:
    generator = random.Random(0)
    words = ["the", "sum", "of", "apples", "is", "twelve", "because", "each", "basket", "holds", "three", "and", "four"]
    with path.open("w") as file:
        for _ in range(count):
            texts = [" ".join(generator.choices(words, k=generator.randint(20, 100))) for _ in range(2)]
            turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)]
            file.write(json.dumps({"messages": turns}) + "\n")


def measure(path: Path) -> tuple[float, float, float]:
    """Returns the seconds taken, and the peak resident MB before and after."""
    from trunkline import SFTConfig, SFTTrainer
    from trunkline.engine.setup import Setup

    setup = Setup(MODEL, SFTConfig(assistant_only_loss=True, token_cache_dir=path.parent))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    SFTTrainer.prepare(setup, path).report()
    return time.perf_counter() - start, before / 1e3, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[20_000, 200_000])
    for count in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(path := Path(folder) / "rows.jsonl", count)
            for cache in ("empty", "filled"):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds, before, peak = pool.apply(measure, [path])
                print(f"{count:>8,} rows, {cache:<6} cache: {seconds:6.1f} s, peak {peak:.0f} MB ({before:.0f} before)")


if __name__ == "__main__":
    main()
