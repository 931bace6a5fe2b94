"""Ctrl-C and SIGTERM, held back until the run is at a point where it can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from torch import nn


class Interrupts:
    """A signal raises at the next forward or between steps, and so never inside an optimizer step or a save.

    Ctrl-C raises `KeyboardInterrupt`, and SIGTERM `SystemExit(143)`. A second Ctrl-C raises at once.
    """

    def __init__(self) -> None:
        self.forced = False  # whether it raised at once, wherever the run was
        self._received: int | None = None
        self._at_once = False

    @contextmanager
    def catching(self, embedding: nn.Module) -> Iterator[None]:
        """Every forward starts at `embedding`, whatever wraps the model."""
        self._received, self.forced = None, False
        main = threading.current_thread() is threading.main_thread()
        before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if main}
        try:
            for number in before:
                signal.signal(number, self._receive)
            with embedding.register_forward_pre_hook(lambda *_: self.check()):
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For users' code, which may block for long and changes nothing that a checkpoint holds."""
        self._at_once = True
        try:
            self.check()
            yield
        finally:
            self._at_once = False

    def check(self) -> None:
        if self._received is not None:
            raise KeyboardInterrupt if self._received == signal.SIGINT else SystemExit(128 + self._received)

    def _receive(self, number: int, _: FrameType | None) -> None:
        self.forced = number == self._received == signal.SIGINT
        self._received = number
        if self.forced or self._at_once:
            self.check()
