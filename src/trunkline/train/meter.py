"""What a step cost: its time by phase, the tokens that it computed, and the peak of memory."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch

from trunkline import distributed
from trunkline.methods.method import Update, timed
from trunkline.model.policy import Policy
from trunkline.tree.batch import Batch, fed_ids
from trunkline.tree.layout import tree_size
from trunkline.types import Ints, Sample

PHASES = ("sample", "reward", "reference", "update")
RATE, PEAK = "perf/tokens_per_second", "perf/peak_memory_gb"


class Meter:
    """Measures the steps of one run."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._times: dict[str, float] = {}
        self._start, self._tokens, self._seconds, self._peak = 0.0, 0, 0.0, 0

    def begin_step(self) -> None:
        self._times, self._start = {f"time/{phase}": 0.0 for phase in PHASES}, time.perf_counter()

    @contextmanager
    def updating(self, update: Update) -> Iterator[Update]:
        """Times the update that it yields. A reference that runs inside each forward counts as its own phase."""

        spans: list[tuple[Any, Any]] = []  # the start and the end of each pass of the reference

        @contextmanager
        def reference() -> Iterator[None]:
            assert update.reference
            start = _mark(self.policy.device)
            with update.reference():
                yield
            spans.append((start, _mark(self.policy.device)))

        with timed(self._times, "update"):
            yield replace(update, reference=reference) if update.reference else update
        self._times["time/reference"] = sum(_seconds_between(start, end) for start, end in spans)
        self._times["time/update"] -= self._times["time/reference"]

    def end_step(self, update: Update, batches: Sequence[Batch]) -> dict[str, float]:
        """Collective. `batches` are those that this rank trained on."""
        fed = [self._fed(sample) for sample in update.samples]
        mine = sum(batch.size for batch in batches), sum(len(fed[row]) for batch in batches for row in batch.sample_ids)
        computed, row_by_row, peaks = zip(*distributed.gather((*mine, peak_bytes(self.policy.device))), strict=True)
        tokens, seconds = sum(sample.size for sample in update.samples), time.perf_counter() - self._start
        self._tokens, self._seconds = self._tokens + tokens, self._seconds + seconds
        self._peak = max(self._peak, *peaks)
        return {
            **{name: spent + update.metrics.get(name, 0.0) for name, spent in self._times.items()},
            "step_time": seconds,
            RATE: tokens / seconds,
            "perf/tokens_computed": sum(computed),
            "perf/tokens_distinct": tree_size(fed),
            "perf/tree_saving": 1 - sum(computed) / sum(row_by_row) if any(row_by_row) else 0.0,
            PEAK: self._peak / 1e9,
        }

    def totals(self) -> dict[str, float]:
        """Over all its steps, without the evaluations and checkpoints between them."""
        return {RATE: self._tokens / self._seconds, PEAK: self._peak / 1e9} if self._seconds else {}

    def _fed(self, sample: Sample) -> Ints:
        ids = fed_ids(sample, self.policy.reads_whole)
        return ids if sample.source_ids is None else np.concatenate([sample.source_ids, ids])


def _mark(device: torch.device) -> Any:
    """Notes the time at which the work queued so far is done. A CUDA event does so without waiting for it."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def _seconds_between(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    return start.elapsed_time(end) / 1000  # `timed` has waited for the GPU


def peak_bytes(device: torch.device) -> int:
    """The most that the device has held since the process began; on a CPU, the process's peak resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # it records no peak, but its allocator keeps what it has taken
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
