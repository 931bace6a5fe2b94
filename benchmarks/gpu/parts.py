"""Lists the parts of the run. The most useful come first, because the time limit may leave out the last ones."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.common import DEVICE
from benchmarks.gpu import text
from benchmarks.gpu.shapes import SHAPES, Shape, save_model
from benchmarks.workloads import WORKLOADS, Result, Settings, Workload, measure

ROOT = Path(__file__).parents[2]
# The hybrid and the mixture of experts train an adapter, because full gradients and moments would leave no room for a
# step in 16 GB. Each line is a shape, a workload and a library.
TIMINGS = """
dense fewshot trunkline
dense fewshot trl
dense sft trunkline
dense sft trl
dense dpo trunkline
dense dpo trl
dense zeroshot trunkline
dense zeroshot trl
hybrid lora trunkline
moe attention trunkline
hybrid lora trl
moe attention trl
"""
STEPS = {"GRPO": 3, "SFT": 5, "DPO": 5}
# The tokens in a workload's longest row or pair.
ROW_TOKENS = {"fewshot": 455, "lora": 455, "attention": 455, "zeroshot": 272, "sft": 383, "dpo": 1136}
SMALL_CARD = 20e9  # bytes. On a smaller GPU, DPO's reference does not fit while the dense model trains
RESERVED = 1e9  # bytes for CUDA's context and TRL's logits
SHARE = 0.3  # the share of the time limit for a part that may have kernels to compile
TEST_WORKERS = 4  # the most pytest workers to start
CHECKPOINTED = 1 / 8  # about the share of the activations that gradient checkpointing keeps


@dataclass(frozen=True)
class Part:
    name: str
    attempts: Sequence[Callable[[], Any]]  # the next one runs only if this one runs out of memory
    share: float  # the most of the time limit that it may use. Unused time goes to later parts
    needs: str | None = None  # the part that must have passed
    skip: str | None = None  # why it cannot run on this machine


@dataclass(eq=False)
class Tests:
    """A pytest plugin that sorts tests by their outcome, and keeps the reason for each that did not pass."""

    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        name = report.nodeid.partition("::")[2] or report.nodeid
        if report.failed:
            self.passed = [other for other in self.passed if other != name]  # its teardown may be what failed
            self.failed[name] = report.longreprtext
        elif report.skipped:
            self.skipped[name] = (
                f"expected to fail {report.wasxfail}" if hasattr(report, "wasxfail") else report.longrepr[2]
            )
        elif report.when == "call":
            self.passed.append(name)


def run_tests(path: Path, workers: int) -> Tests:
    import pytest

    tests = Tests()
    # Other packages' plugins take time to import, and these tests need none.
    options = ["--verbose", "--tb=short", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
    if workers > 1 and find_spec("xdist"):  # the tests spend most of their time compiling, on the CPU
        options += ["-p", "xdist.plugin", "--numprocesses", str(workers)]
    status = pytest.main([str(path), *options], [tests])
    if status != pytest.ExitCode.OK and not tests.failed:
        raise RuntimeError(f"pytest ended with {pytest.ExitCode(status).name}")
    if DEVICE.type == "cuda" and not (tests.passed or tests.failed):
        raise RuntimeError("every test was skipped, although there is a GPU")
    return tests


def time_workload(library: str, name: str, settings: Settings) -> Result:
    """Times a workload. Every step has the same rows, so all compilation and graph capture happen in the first."""
    workload = WORKLOADS[name]
    end = 8 + workload.batch // workload.options["num_generations"] if workload.method == "GRPO" else None
    result = measure(library, name, settings, text.rows()[:end])
    losses = [step["loss"] for step in result.history]
    if not all(map(math.isfinite, losses)):
        raise RuntimeError(f"the losses of the steps were {losses}")
    return result


def trl_settings(shape: Shape, name: str, ours: Settings, card_bytes: float) -> list[Settings]:
    """Returns settings for the device batches that may fit. The largest come first, as they are fastest on a GPU."""
    workload = WORKLOADS[name]
    room = card_bytes - RESERVED - shape.weights * _trl_bytes_per_weight(workload, ours)
    sizes = [size for size in (32, 16, 8, 4, 2, 1) if workload.batch % size == 0]
    return [
        replace(ours, device_batch=size, checkpointing=checkpointing)
        for checkpointing, kept in ((False, 1), (True, CHECKPOINTED))
        for size in sizes
        if size * ROW_TOKENS[name] * shape.token_bytes * kept <= room or (checkpointing and size == 1)
    ]


def _trl_bytes_per_weight(workload: Workload, settings: Settings) -> int:
    if workload.lora:  # the base is in half precision
        return 2
    # The weight, its gradient, two moments and autocast's copy. DPO's reference is a second model.
    return 22 if workload.method == "DPO" and settings.keeps_reference else 18


def all_parts(folder: Path, small: bool, precision: str, card_bytes: float) -> list[Part]:
    """Returns every part of the run. The parts save their models under `folder`."""
    card_bytes = math.inf if small else card_bytes
    workers = 1 if small else min(TEST_WORKERS, os.cpu_count() or 1)
    parts = {"tests": Part("tests", [partial(run_tests, ROOT / "tests/cuda/test_paths.py", workers)], SHARE)}
    for line in TIMINGS.strip().splitlines():
        shape, name, library = line.split()
        workload, model = WORKLOADS[name], f"{shape} model"
        parts.setdefault(model, Part(model, [partial(save_model, SHAPES[shape], small, folder / shape)], 0.1))
        steps = 2 if small else STEPS[workload.method]
        ours = Settings(str(folder / shape), steps, workload.batch, precision, None, card_bytes >= SMALL_CARD)
        tries = trl_settings(SHAPES[shape], name, ours, card_bytes) if library == "trl" else [ours]
        attempts = [partial(time_workload, library, name, settings) for settings in tries]
        parts[line] = Part(line, attempts, SHARE, model, None if find_spec(library) else "TRL is not installed.")
    return list(parts.values())


def chosen(parts: list[Part], words: Sequence[str]) -> list[Part]:
    """Returns the parts that have one of `words` in their name, and the parts that those depend on."""
    wanted = [part for part in parts if not words or set(words) & set(part.name.split())]
    return [part for part in parts if part in wanted or part.name in {one.needs for one in wanted}]
