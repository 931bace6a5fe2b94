"""The state of a simulated accelerator: which storages it holds, what it has done, and which rules were broken."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path

import torch

import trunkline

PACKAGE = f"{Path(trunkline.__file__).parent}/"


@dataclass
class Counts:
    """Each counter is keyed by the innermost line of trunkline on the stack, as in "model/head.py:81"."""

    launches: Counter = field(default_factory=Counter)  # operations other than views; a graph's replay is one
    syncs: Counter = field(default_factory=Counter)  # the host waits for the device, as in a blocking copy
    uploads: Counter = field(default_factory=Counter)
    downloads: Counter = field(default_factory=Counter)
    captures: Counter = field(default_factory=Counter)  # of more than one operation
    replayed: Counter = field(default_factory=Counter)  # operations inside the graphs that were replayed

    def totals(self):
        return {one.name: getattr(self, one.name).total() for one in fields(self)}


class Allocation:
    """Marks a storage as being on the device, and lives as long as the storage."""

    def __init__(self, device, size):
        self.device, self.size = device, size
        device.allocated += size
        device.peak = max(device.peak, device.allocated)

    def __del__(self):
        self.device.allocated -= self.size


class Device:
    def __init__(self, kind, memory):
        self.kind, self.memory, self.device = kind, memory, torch.device(kind, 0)
        self.allocated = self.peak = self.cache_releases = 0
        self.faults = Counter()  # by (rule, line)
        self.operations = set()  # every aten overload that has run on the device
        self.generator = torch.Generator()
        self.capture = None  # the graph that is being recorded
        self.aside = False  # whether the current stream is another than the default one
        self.workspace = None  # the scratch memory of cuBLAS on that stream
        self.sync_debug_mode = 0
        self.creating = False  # whether a tensor that C++ makes from nothing belongs on the device
        self.quiet = False  # whether operations are neither counted nor checked
        self._counts = []

    @contextmanager
    def counting(self):
        """Yields the `Counts` of what happens while it is open."""
        self._counts.append(counts := Counts())
        try:
            yield counts
        finally:
            self._counts = [other for other in self._counts if other is not counts]

    @contextmanager
    def setting(self, **values):
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def holds(self, tensor):
        allocation = getattr(storage_of(tensor), "allocation", None)
        return allocation is not None and allocation.device is self

    def allocate(self, tensor):
        storage = storage_of(tensor)
        if storage is None or self.holds(tensor):
            return tensor
        if self.allocated + storage.nbytes() > self.memory:
            if self.kind == "cuda":
                raise torch.OutOfMemoryError("CUDA out of memory.")
            raise RuntimeError("MPS backend out of memory (simulated).")
        storage.allocation = Allocation(self, storage.nbytes())
        if self.kind == "mps" and tensor.dtype in (torch.float64, torch.complex128):
            self.fault("float64 on MPS")
        return tensor

    def count(self, counter, number=1):
        if self.capture and counter == "launches" and not self.quiet:
            self.capture.launches += number
        if self._counts and number and not self.quiet:
            line = source_line()
            for counts in self._counts:
                getattr(counts, counter)[line] += number

    def fault(self, rule):
        """Records it and does not raise, because the product falls back on another path after many exceptions."""
        if not self.quiet:
            self.faults[rule, source_line()] += 1

    def sync(self, cause):
        if self.sync_debug_mode == "error" and not self.quiet:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.count("syncs")
        if self.capture:
            self.fault(f"sync in a graph capture ({cause})")

    def transfer(self, source, non_blocking):
        """Counts a copy of `source` to the other side. An upload is asynchronous only from pinned memory."""
        upload = not self.holds(source)
        self.count("uploads" if upload else "downloads")
        if not non_blocking or (upload and not is_pinned(source)):
            self.sync("copy")


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return None if tensor.is_meta or tensor.is_sparse else tensor.untyped_storage()


def is_pinned(tensor):
    return getattr(storage_of(tensor), "pinned", False)


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def source_line():
    frame = sys._getframe(2)
    while frame and not frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(PACKAGE)}:{frame.f_lineno}" if frame else "outside trunkline"
