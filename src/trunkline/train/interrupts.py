"""Delays Ctrl-C and SIGTERM until the run is at a point where it can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from torch import nn

from trunkline import distributed

_replaced: dict[int, Any] = {}  # the program's own handlers


def _put_back() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


if hasattr(os, "register_at_fork"):  # a reward's worker process must die when it is told to
    os.register_at_fork(after_in_child=_put_back)


class Interrupts:
    """Turns a signal into an exception at the next forward pass or between steps.

    So it never interrupts an optimizer step or a save. Ctrl-C raises `KeyboardInterrupt`, and SIGTERM raises
    `SystemExit(143)`. A second Ctrl-C raises at once. On several ranks, a training pass is finished first.
    """

    def __init__(self) -> None:
        self.forced = False  # whether a second Ctrl-C raised at once, wherever the run was
        self._received: int | None = None
        self._at_once = False

    @contextmanager
    def catching(self, embedding: nn.Module) -> Iterator[None]:
        """Catches signals while open. It checks for them at `embedding`, where every forward pass starts."""
        self._received, self.forced = None, False
        main = threading.current_thread() is threading.main_thread() and not _replaced

        def check_if_local(*_: Any) -> None:
            if distributed.in_local_section():
                self.check()

        try:
            if main:
                for number in (signal.SIGINT, signal.SIGTERM):
                    _replaced[number] = signal.signal(number, self._receive)
            with embedding.register_forward_pre_hook(check_if_local):
                yield
        finally:
            if main:
                _put_back()

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Lets a signal raise immediately while open.

        This is for the user's code, which may block for a long time and changes nothing that a checkpoint holds.
        """
        self._at_once = True
        try:
            self.check()
            yield
        finally:
            self._at_once = False

    def check(self) -> None:
        if self._received is not None:
            raise KeyboardInterrupt if self._received == signal.SIGINT else SystemExit(128 + self._received)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.forced = number == self._received == signal.SIGINT
        self._received = number
        if number == signal.SIGTERM and callable(own := _replaced.get(number)):
            with suppress(SystemExit):  # the exit follows the save
                own(number, frame)
        if self.forced or self._at_once:
            self.check()
