"""Times workloads beside TRL, each library in a process of its own. Run it on an otherwise idle machine."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS, Rows

ROWS = 256


def read_gsm8k(path: str | None) -> Rows:
    if path:
        return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n")[:ROWS]]
    import datasets

    return datasets.load_dataset("openai/gsm8k", "main", split=f"train[:{ROWS}]").to_list()


def run(library: str, workload: str, steps: int, batch: int, folder: Path) -> dict[str, Any]:
    arguments = [library, workload, str(steps), str(batch), str(folder / "rows.json"), str(folder / "result.json")]
    done = subprocess.run([sys.executable, "-m", "benchmarks.workloads", *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library} failed on {workload}:\n{done.stderr[-4000:]}")
    return json.loads((folder / "result.json").read_text())


def describe(library: str, result: dict[str, Any]) -> str:
    split = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in result["split"].items())
    return (
        f"  {library + ' ' + result['version']:<16}{result['seconds']:7.1f} s a step"
        f"{result['peak_bytes'] / 1e9:7.1f} GB peak{result['tokens']:8.0f} tokens a step   {split}"
    ).rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=["fewshot", "sft", "dpo"], help=f"any of {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--steps", type=int, default=2, help="steps to time; the first counts too")
    parser.add_argument("--gsm8k", help="GSM8K's train.jsonl; by default it is read from the Hub")
    parser.add_argument("--batch", type=int, help="another device batch to try for TRL")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "rows.json").write_text(json.dumps(read_gsm8k(options.gsm8k)))
        for workload in options.workloads:
            print(f"{workload}, mean of {options.steps} steps", flush=True)
            seconds = []
            for library in ["trunkline"] if options.alone else ["trunkline", "trl"]:
                result = run(
                    library,
                    workload,
                    options.steps,
                    options.batch or WORKLOADS[workload].trl_device_batch,
                    Path(folder),
                )
                seconds.append(result["seconds"])
                print(describe(library, result), flush=True)
            if not options.alone:
                print(f"  ratio: {seconds[1] / seconds[0]:.1f}x TRL's speed")


if __name__ == "__main__":
    main()
