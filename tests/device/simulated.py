"""A simulated GPU. Tensors hold real CPU values, and each storage is marked as being on the host or the device.

    with simulated("cuda", capability=T4) as device:
        trainer = ...
        with device.counting() as counts:
            trainer.train()
    counts.syncs.most_common()

Leaving the block fails if a rule was broken: see `Device.faults`. Only the thread that entered it sees the device.
The counts are of aten operations, so they leave out what a real kernel library splits or fuses.
"""

import os
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import bitsandbytes  # noqa: F401  (would load its CUDA back end if peft first imported it in a simulation)
import torch
from torch.nn.attention.flex_attention import flex_attention

from tests.device import fused
from tests.device.calls import Calls
from tests.device.graph import Graph
from tests.device.operations import Operations
from tests.device.state import Device
from trunkline import SFTTrainer  # noqa: F401  (loads the modules that import flex_attention by name)

T4, A100 = (7, 5), (8, 0)
_CACHED = type(cache(int))


@contextmanager
def simulated(kind="cuda", *, capability=A100, memory=2 * 10**9):
    """Yields the `Device`. `kind` is "cuda" or "mps", and an allocation past `memory` bytes fails."""
    device = Device(kind, memory)
    fakes = _common(device) + (_cuda(device, capability) if kind == "cuda" else _mps(device))
    with ExitStack() as stack:
        stack.enter_context(_forgetting_cached_answers())
        stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))  # which loads in threads
        for owner, attributes in fakes:
            stack.enter_context(mock.patch.multiple(owner, **attributes))
        # Checkpointing compares devices in a hook that C++ calls, where every tensor shows as the CPU's.
        checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
        stack.enter_context(mock.patch.dict(checks, default=lambda x: {"shape": x.shape, "dtype": x.dtype}))
        if kind == "cuda":
            kernels = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            kernels.impl("bmm.dtype", fused.bmm, "CPU")
        with Operations(device), Calls(device):
            yield device
    broken = [f"{rule} at {line}, {times} times" for (rule, line), times in device.faults.items()]
    assert not broken, "\n".join([f"On a {kind} device:", *broken])


def _common(device):
    def on_cpu(function):
        """The CPU's autocast stands in for the device's."""
        return lambda kind="cuda", *args: function("cpu" if kind == device.kind else kind, *args)

    def group(lists, with_indices=False, group=torch._C._group_tensors_by_device_and_dtype):
        groups = group(lists, with_indices).items()
        return {(members[0][0][0].device, dtype): members for (_, dtype), members in groups}

    def release():
        device.cache_releases += 1

    autocast = ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")
    module = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "synchronize": lambda *_: device.sync("synchronize"),
        "empty_cache": release,
        "manual_seed": device.generator.manual_seed,
        "get_rng_state": lambda device=None, state=device.generator.get_state: state(),
        "set_rng_state": lambda state, device=None, restore=device.generator.set_state: restore(state),
    }
    return [
        (torch, {name: on_cpu(getattr(torch, name)) for name in autocast}),
        (torch._C, {"_group_tensors_by_device_and_dtype": group}),
        (getattr(torch, device.kind), module),
    ]


def _cuda(device, capability):
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=partial(device.sync, "synchronize"))
    properties = SimpleNamespace(
        name="Simulated GPU", major=capability[0], minor=capability[1], total_memory=device.memory
    )

    vars(properties).update(memory_clock_rate=5_001_000, memory_bus_width=256)  # transformers reads them for experts

    def reset_peak(*_):
        device.peak = device.allocated

    cuda = {
        "_initialized": True,
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "set_device": lambda _: None,
        "device": nullcontext,
        "get_device_properties": lambda device=None: properties,
        "manual_seed_all": device.generator.manual_seed,
        "mem_get_info": lambda *_: (device.memory - device.allocated, device.memory),
        "memory_allocated": lambda *_: device.allocated,
        "memory_reserved": lambda *_: device.allocated,
        "max_memory_allocated": lambda *_: device.peak,
        "reset_peak_memory_stats": reset_peak,
        "Stream": lambda *_: stream,
        "current_stream": lambda *_: stream,
        "stream": lambda _: device.setting(aside=True),
        "Event": partial(_Event, device),
        "CUDAGraph": partial(Graph, device),
        "is_current_stream_capturing": lambda: device.capture is not None,
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": partial(setattr, device, "sync_debug_mode"),
    }
    users = [module for module in _modules("trunkline") if vars(module).get("flex_attention") is flex_attention]
    kernel = partial(fused.flex_attention, device)
    return [
        (torch.cuda, cuda),
        (torch, {"compile": lambda function, **_: function}),
        *((module, {"flex_attention": kernel}) for module in users),
    ]


def _mps(device):
    memory = {
        "recommended_max_memory": lambda: device.memory,
        "current_allocated_memory": lambda: device.allocated,
        "driver_allocated_memory": lambda: device.peak,
    }
    absent = {"is_available": lambda: False}
    return [(torch.mps, memory), (torch.backends.mps, {"is_available": lambda: True}), (torch.cuda, absent)]


class _Event:
    def __init__(self, device, **_):
        self.device = device

    def record(self, stream=None):
        self.time = time.perf_counter()

    def synchronize(self):
        self.device.sync("event")

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


def _modules(*packages):
    return [module for name, module in list(sys.modules.items()) if name.startswith(packages)]


@contextmanager
def _forgetting_cached_answers():
    """Clears each `functools.cache` that was filled meanwhile, since it may hold a fake or an answer about one."""

    def sizes():
        values = (
            one
            for module in _modules("trunkline", "transformers.utils", "transformers.integrations.")
            for one in vars(module).values()
        )
        return {one: one.cache_info().currsize for one in values if type(one) is _CACHED}

    before = sizes()
    try:
        yield
    finally:
        for function, size in sizes().items():
            if size > before.get(function, 0):
                function.cache_clear()
