"""Measures how long the phases of a step take, on a device that works asynchronously."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """Adds up the seconds spent in named phases."""

    def __init__(self, *phases: str) -> None:
        """The given `phases` are reported even if no time is spent in them."""
        self.metrics = {f"time/{phase}": 0.0 for phase in phases}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = _synchronised_clock()
        yield
        name = f"time/{phase}"
        self.metrics[name] = self.metrics.get(name, 0.0) + _synchronised_clock() - start


class DeviceTimer:
    """Adds up spans of work without waiting for the device. On CUDA it records events."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spans: list[tuple[Any, Any]] = []

    @contextmanager
    def span(self) -> Iterator[None]:
        start = self._mark()
        yield
        self._spans.append((start, self._mark()))

    def seconds(self) -> float:
        """Returns the total. The device must have finished the work."""
        if self._device.type == "cuda":
            return sum(start.elapsed_time(end) for start, end in self._spans) / 1000
        return sum(end - start for start, end in self._spans)

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def _synchronised_clock() -> float:
    """Waits for the GPU first, because its queued work would otherwise be charged to the next phase."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
