"""Runs coroutines on background event loops, each of which has its own thread."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def start_on(name: str, work: Coroutine[Any, Any, T]) -> Future[T]:
    """Starts `work` on the event loop called `name`, and returns its future."""
    return asyncio.run_coroutine_threadsafe(work, _loop(name, os.getpid()))


@cache
def _loop(name: str, process: int) -> asyncio.AbstractEventLoop:
    """Returns the event loop called `name`, and starts it on first use.

    The loop lasts as long as the process, because clients and locks stay bound to the loop that first ran them.
    `process` is part of the cache key because a forked process inherits no threads, and needs a new loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"trunkline-{name}", daemon=True).start()
    return loop
