"""This process among the ranks, and the collective operations on Python values. In one process those do nothing.

Every rank runs the same steps on the same data, and only the heavy work is dealt out. The ranks meet on a Gloo group
of their own. At a meeting each says what it came for: the next step, a weight that it needs, or its own failure. So a
rank that is waiting still serves one that is working, and an error on one is raised on all.
"""

import atexit
import heapq
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

from trunkline.errors import TrunklineError, first_line

T = TypeVar("T")
Item = TypeVar("Item")
_STEP, _REQUEST, _FAILURE = range(3)
_TOLD = "_known_to_every_rank"

_alone = ContextVar("alone", default=False)
_group: Any = None
_unheard = False  # whether this rank has had a failure that did not reach the others


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def device(use_cpu: bool) -> Any:
    import torch

    if not use_cpu and torch.cuda.is_available():
        return torch.device("cuda", local_rank() if "LOCAL_RANK" in os.environ else torch.cuda.current_device())
    return torch.device("mps" if not use_cpu and world_size() == 1 and torch.backends.mps.is_available() else "cpu")


def start(on: Any, backend: str | None, seconds: float) -> None:
    """Joins the other ranks. A process group that the program has set up already is used as it is."""
    global _group
    import torch
    import torch.distributed as dist

    if on.type == "cuda":
        if on.index >= (count := torch.cuda.device_count()):
            raise TrunklineError(f"LOCAL_RANK={on.index}, and this node has {count} GPUs. Start one process for each.")
        torch.cuda.set_device(on)
    timeout = timedelta(seconds=seconds)
    if not dist.is_initialized():
        backend = backend or ("nccl" if on.type == "cuda" else "gloo")
        with _connecting(backend):
            dist.init_process_group(backend, timeout=timeout)
            dist.all_reduce(one := torch.ones(1, device=on))  # NCCL connects only when it is first used
            one.item()
        atexit.register(_leave)
    if (dist.get_rank(), dist.get_world_size()) != (rank(), world_size()):
        raise TrunklineError(
            f"The process group has {dist.get_world_size()} ranks, and the launcher's WORLD_SIZE is {world_size()}."
        )
    if _group is None:
        with _connecting("gloo"):
            _group = dist.new_group(backend="gloo", timeout=timeout)
        # Gloo's threads free a finished operation's tensors, and abort the process if Python has begun to shut down.
        atexit.register(time.sleep, 0.5)


@contextmanager
def _connecting(backend: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        variable = "NCCL_SOCKET_IFNAME" if backend == "nccl" else "GLOO_SOCKET_IFNAME"
        now = f"is {os.environ[variable]!r}" if variable in os.environ else "is not set"
        advice = (
            f"Set {variable}, which {now}, to the network interface on which the nodes reach each other: one that "
            "`ip address` lists, such as eth0, or lo on a single node."
        )
        if not {"MASTER_ADDR", "MASTER_PORT", "RANK"} <= os.environ.keys():
            advice = "Launch with torchrun."
        raise TrunklineError(f"The ranks could not connect over {backend} ({first_line(error)}). {advice}") from error


def _leave() -> None:
    """Closing NCCL waits for the other ranks. One that has failed alone must exit, so that the launcher ends them."""
    import torch.distributed as dist

    failed = _unheard or hasattr(sys, "last_value")  # which an uncaught exception leaves
    if dist.is_initialized() and not (failed and dist.get_backend() == "nccl"):
        dist.destroy_process_group()


def is_initialized() -> bool:
    return _group is not None


def in_local_section() -> bool:
    """Whether this rank is at work of its own, where it may raise without leaving another waiting."""
    return world_size() == 1 or _alone.get()


def barrier(purpose: str = "") -> None:
    """Waits for every rank. It is an error if another has come for a different `purpose`."""
    if world_size() > 1:
        _attend([_STEP, zlib.crc32(purpose.encode()), 0], purpose)


def gather(value: T, purpose: str = "") -> list[T]:
    """Every rank's `value`, in rank order, on every rank."""
    barrier(purpose)
    return _values(value) if world_size() > 1 else [value]


def run_and_gather(work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. An exception on any is raised on all."""
    token = _alone.set(True)
    try:
        result = work()
    except BaseException as error:
        broadcast_error(error)
        raise
    finally:
        _alone.reset(token)
    return gather(result)


def run_on_rank0(work: Callable[[], T]) -> T:
    """Runs `work` on rank 0 alone. Its result or its exception reaches all."""
    results: list[Any] = run_and_gather(work if rank() == 0 else lambda: None)
    return results[0]


def map_sharded(work: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """`work` on every item, each done by one rank."""
    shares = run_and_gather(lambda: [work(item) for item in items[rank() :: world_size()]])
    return [shares[at % len(shares)][at // len(shares)] for at in range(len(items))]


def assign_ranks(costs: Sequence[float]) -> list[int]:
    """A rank for each piece of work: the dearest first, each to the rank that has least."""
    loads, chosen = [(0.0, number) for number in range(world_size())], [0] * len(costs)
    for at in sorted(range(len(costs)), key=lambda at: -costs[at]):
        load, chosen[at] = loads[0]
        heapq.heapreplace(loads, (load + costs[at], chosen[at]))
    return chosen


def broadcast_error(error: BaseException, seconds: float | None = None) -> bool:
    """Has the others raise too, at their next meeting. Returns whether all came to one, within `seconds` if given."""
    global _unheard
    if world_size() > 1 and _told(error) is None and not lost_contact(error):
        setattr(error, _TOLD, False)
        with suppress(RuntimeError):
            _attend([_FAILURE, 0, 0], error, seconds)
            setattr(error, _TOLD, True)
        _unheard |= not _told(error)
    return world_size() == 1 or bool(_told(error))


def all_gather(everyone: Any, mine: Any, group: Any = None, *, async_op: bool = False) -> Any:
    """Newer torch has renamed this, and warns at every use of the old name."""
    import torch.distributed as dist

    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(everyone, mine, group, async_op=async_op)


def lost_contact(error: BaseException) -> bool:
    """Whether `error` is what a collective raises when another rank has died or does not come."""
    signs = ("gloo", "nccl", "connection closed", "connection reset", "timed out waiting")
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)


class Service:
    """A collective operation that any one rank may call for, at any time. The others join in when they next wait."""

    _all: ClassVar["WeakValueDictionary[int, Service]"] = WeakValueDictionary()
    _made = 0

    def __init__(self, operation: Callable[[int], Any]) -> None:
        Service._made += 1  # every rank makes the same ones in the same order
        self.operation, self._number = operation, Service._made
        Service._all[self._number] = self

    def __call__(self, key: int) -> Any:
        return _attend([_REQUEST, self._number, key], "weights") if world_size() > 1 else self.operation(key)


def _attend(mine: list[int], about: str | BaseException, seconds: float | None = None) -> Any:
    import torch

    while True:
        table = torch.empty(world_size() * 3, dtype=torch.int64, device="cpu")  # whatever the program's default is
        work = all_gather(table, torch.tensor(mine, device="cpu"), _group, async_op=True)
        work.wait(timedelta(seconds=seconds or 0))  # 0 leaves it to the group's own limit
        messages = table.view(-1, 3).tolist()
        # The furthest request goes first, so that ranks which walk through the same layers fall into step.
        kind, service, key = first = max(messages)
        if kind == _REQUEST:
            result = Service._all[service].operation(key)
            if first == mine:
                return result
        elif kind == _FAILURE or first != min(messages):
            return _fail(about)
        else:
            return None


def _fail(about: str | BaseException) -> None:
    reports = _values(about if isinstance(about, str) else _portable(about))
    if isinstance(about, str):
        error = next((report for report in reports if isinstance(report, BaseException)), None) or TrunklineError(
            f"The ranks are out of step: they came to {' and to '.join(sorted({r or 'train' for r in reports}))}. "
            "Make the same calls on the trainer in every process."
        )
        setattr(error, _TOLD, True)
        raise error


def _portable(error: BaseException) -> BaseException:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return KeyboardInterrupt() if isinstance(error, KeyboardInterrupt) else SystemExit(error.code)
    known = isinstance(error, TrunklineError)
    return TrunklineError(f"Rank {rank()} failed: {error if known else first_line(error)}")


def _told(error: BaseException | None) -> bool | None:
    """None if it has not been tried."""
    return None if error is None else getattr(error, _TOLD, _told(error.__cause__))


def _values(value: Any) -> list[Any]:
    import torch.distributed

    values: list[Any] = [None] * world_size()
    torch.distributed.all_gather_object(values, value, _group)
    return values
