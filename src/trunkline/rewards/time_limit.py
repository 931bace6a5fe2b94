"""Warns about a slow reward function, and interrupts one that exceeds its time limit.

The function runs on the calling thread, because many reward functions need the main thread. SIGALRM is not used, so
that they can use it themselves.
"""

import contextvars
import ctypes
import math
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from trunkline._util.notices import warn

T = TypeVar("T")
FIRST_WARNING_SECONDS = 60.0
_RETRY_SECONDS = 0.5  # the pause between interruptions, for code that catches one or blocks again while it cleans up

_watched: list["_WatchedCall"] = []  # the calls in progress on the main thread, innermost last


class TimeUp(BaseException):
    """Interrupts a call that has exceeded its limit. It is not an `Exception`, since rewards often catch those."""


class TimeLimit:
    """The time limit of one reward function.

    It warns when a call has taken a minute, and again whenever a call takes twice as long as the last warning said.
    """

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds or math.inf
        self.warn_after = FIRST_WARNING_SECONDS

    def run(self, work: Callable[[], T], describe: Callable[[FrameType | None], str]) -> T:
        """Returns the result of `work`, or raises `TimeUp` with a description of the call.

        `describe` writes that description, from the stack frame that the call has reached.
        """
        call = _WatchedCall(self, describe)
        try:
            try:
                call.start()
                result = work()
            finally:
                call.stop()
        except (TimeUp, Exception):  # the function may have turned the interruption into an error of its own
            call.stop()  # the interruption may have landed inside the first stop()
            if call.expired is None:
                raise
        if call.expired is not None:
            raise TimeUp(call.expired)
        return result


class _WatchedCall:
    """One call under a time limit.

    A watcher thread checks the clock and interrupts a call that is blocked. A CPU-time timer interrupts a call that
    holds the GIL, where that thread cannot run.
    """

    def __init__(self, limit: TimeLimit, describe: Callable[[FrameType | None], str]) -> None:
        self.expired: str | None = None  # the description of the call when its time ran out
        self._limit, self._describe = limit, describe
        self._started = time.monotonic()
        self._thread = threading.get_ident()
        self._ended = threading.Event()
        self._by_signal = _claim_signal()
        in_context = contextvars.copy_context().run  # the context says whether this rank may warn
        self._watcher = threading.Thread(target=in_context, args=(self._watch,), name="trunkline-limit", daemon=True)

    def start(self) -> None:
        self._watcher.start()
        if self._by_signal:
            _watched.append(self)
            signal.setitimer(signal.ITIMER_VIRTUAL, self._until_due(), _RETRY_SECONDS)

    def stop(self) -> None:
        self._ended.set()
        if self in _watched:
            _watched.remove(self)
            interval = _RETRY_SECONDS if _watched else 0  # a reward may itself call rewards
            signal.setitimer(signal.ITIMER_VIRTUAL, interval, interval)
        if self._watcher.is_alive():
            self._watcher.join()

    def on_signal(self, frame: FrameType | None) -> None:
        if not self._ended.is_set() and self._is_over(frame):
            raise TimeUp

    def _watch(self) -> None:
        while not self._ended.wait(_RETRY_SECONDS if self.expired else self._until_due()):
            if not self._is_over(sys._current_frames().get(self._thread)) or self._ended.is_set():
                continue
            if self._by_signal:
                signal.pthread_kill(self._thread, signal.SIGVTALRM)
            else:  # this takes effect at the thread's next line of Python
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(TimeUp))

    def _until_due(self) -> float:
        due = self._started + min(self._limit.warn_after, self._limit.seconds)
        return max(due - time.monotonic(), 0.001)

    def _is_over(self, frame: FrameType | None) -> bool:
        """Returns whether the time limit has passed, and logs a warning if one is due."""
        limit = self._limit
        elapsed = time.monotonic() - self._started
        if elapsed >= limit.seconds:
            self.expired = self.expired or self._describe(frame)
        elif elapsed >= limit.warn_after:
            limit.warn_after = 2 * elapsed
            end = f"reward_timeout stops the run at {limit.seconds:g} seconds." if limit.seconds < math.inf else ""
            warn(f"After {elapsed:,.0f} seconds, still waiting for {self._describe(frame)}. {end}".rstrip())
        return self.expired is not None


def _claim_signal() -> bool:
    """Installs the SIGVTALRM handler if that is possible, and returns whether it is in place.

    The handler is never removed, because a late signal would then end the process.
    """
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGVTALRM"):
        return False
    if signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL:
        signal.signal(signal.SIGVTALRM, _on_signal)
    return signal.getsignal(signal.SIGVTALRM) is _on_signal


def _on_signal(number: int, frame: Any) -> None:
    for call in _watched:
        call.on_signal(frame)
