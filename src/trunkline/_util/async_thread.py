"""Event loops that run beside the caller, each on a thread of its own."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def start_on(name: str, work: Coroutine[Any, Any, T]) -> Future[T]:
    """Starts `work` on the loop called `name`."""
    return asyncio.run_coroutine_threadsafe(work, _loop(name, os.getpid()))


@cache
def _loop(name: str, process: int) -> asyncio.AbstractEventLoop:
    """It lasts as long as the process, since clients and locks stay bound to the loop that first ran them.

    A forked process inherits no thread, and so needs its own.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"trunkline-{name}", daemon=True).start()
    return loop
