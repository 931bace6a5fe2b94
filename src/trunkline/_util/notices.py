"""Sends messages to the user through the `trunkline` logger, and silences other libraries' output."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trunkline import distributed
from trunkline._util.redact import redact_text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes the control characters in `text`, so that data cannot send commands to the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Stderr(logging.Handler):
    """Prints a message only if none of the program's own handlers gets it, so that it appears exactly once."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = _logger.handlers + (logging.getLogger().handlers if _logger.propagate else [])
        if all(isinstance(handler, _Stderr | logging.NullHandler) for handler in handlers):
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


_logger = logging.getLogger("trunkline")
_logger.addHandler(_Stderr())
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def notice(message: str) -> None:
    """Logs an informational message, on rank 0 only, with secrets redacted."""
    if distributed.rank() == 0:
        _logger.info(printable(redact_text(message)))


def warn(message: str) -> None:
    """Logs a warning, with secrets redacted.

    Outside a local section every rank finds the same problem, so only rank 0 reports it.
    """
    if distributed.rank() == 0 or distributed.in_local_section():
        prefix = f"rank {distributed.rank()}: " if distributed.rank() > 0 else ""
        _logger.warning(printable(prefix + redact_text(message)))


@contextmanager
def no_bars() -> Iterator[None]:
    """Hides transformers' progress bars."""
    from transformers.utils.logging import set_tqdm_hook

    earlier = set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(earlier)


@contextmanager
def no_load_report() -> Iterator[None]:
    """Hides transformers' load report, for a caller that reports missing weights itself."""

    def keeps(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(keeps)
    try:
        yield
    finally:
        logger.removeFilter(keeps)
