"""A CUDA graph: a capture changes no tensor, and a replay repeats the captured operations on the same memory.

No Python runs in a replay, so a number or a tensor that the host has replaced since the capture stays as it was.
"""

import weakref

import torch
from torch import Tensor

from tests.device.state import storage_of, tensors_in


class Address:
    """Where a tensor lay at the capture. Like a pointer in a graph, it does not keep that memory allocated."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(storage_of(tensor)), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class Memory:
    """Stands for a block or a pool, which is freed with its last reference."""

    def __init__(self):
        self.blocks = []


def use_workspace(device):
    """cuBLAS takes its workspace on first use, and in a capture it comes from the graph's pool."""
    if device.workspace is None:
        device.workspace = Memory()
        if device.capture:
            device.capture.memory.blocks.append(device.workspace)
    if device.capture:
        device.capture.workspace = weakref.ref(device.workspace)


class Graph:
    def __init__(self, device):
        self.device, self.memory, self.workspace = device, None, None
        self.launches, self._operations, self._addresses = 0, [], []
        self._pool = {}  # the storages that belong to the graph, by id
        self._originals = {}  # each other storage that the capture wrote to, and a copy from before

    def __del__(self):
        self.device.workspace = None  # torch frees it with any graph of the stream
        if self.device.capture:
            self.device.fault("freeing a graph in a capture")

    def pool(self):
        return weakref.ref(self.memory)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if pool and pool() is None:
            self.device.fault("capture into a pool whose graphs were freed")
        self.device.capture, self.memory = self, (pool and pool()) or Memory()

    def capture_end(self):
        self.device.capture = None
        self.device.count("captures", self.launches > 1)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for storage, original in self._originals.values():
                storage.copy_(original)
        self._originals = {}

    def preserve(self, tensors):
        for storage in map(storage_of, tensors):
            if id(storage) not in self._pool and id(storage) not in self._originals:
                self._originals[id(storage)] = storage, storage.clone()

    def record(self, operation, args, kwargs, result, made):
        def address(tensor):
            if not (tensor.ndim or self.device.holds(tensor)):  # a number, which the kernel takes by value
                return tensor.clone()
            self._addresses.append(Address(tensor))
            return self._addresses[-1]

        self._pool |= {id(storage): storage for storage in map(storage_of, made)}
        outputs = [Address(one) if any(one is new for new in made) else None for one in tensors_in(result)]
        self._operations.append((operation, _mapped(Tensor, address, (args, list(kwargs.items()))), outputs))

    def replay(self):
        self.device.count("launches")
        self.device.count("replayed", self.launches)
        if self.workspace and self.workspace() is None:
            self.device.fault("replay of a graph whose cuBLAS workspace was freed")
        if any(address.storage() is None for address in self._addresses):
            self.device.fault("replay of a graph whose tensors were freed")
            return
        plain = torch.autocast("cpu", enabled=False)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad(), plain:
            for operation, arguments, outputs in self._operations:
                args, kwargs = _mapped(Address, Address.tensor, arguments)
                for output, value in zip(outputs, tensors_in(operation(*args, **dict(kwargs))), strict=True):
                    if output:
                        output.tensor().copy_(value)


def _mapped(kind, function, value):
    if isinstance(value, list | tuple):
        return [_mapped(kind, function, item) for item in value]
    return function(value) if isinstance(value, kind) else value
