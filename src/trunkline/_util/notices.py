"""Tells the user things through the `trunkline` logger, and keeps other libraries' output out of the way."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils.logging import set_tqdm_hook

from trunkline import distributed
from trunkline._util.redact import scrubbed

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that data cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Stderr(logging.Handler):
    """Prints a message unless the program has a handler of its own that gets it, so that it appears exactly once."""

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
    if distributed.rank() == 0:
        _logger.info(printable(scrubbed(message)))


def warn(message: str) -> None:
    """What every rank finds, the first alone says."""
    if distributed.rank() == 0 or distributed.in_local_section():
        _logger.warning(printable(f"rank {distributed.rank()}: " * (distributed.rank() > 0) + scrubbed(message)))


@contextmanager
def no_bars() -> Iterator[None]:
    earlier = set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(earlier)


@contextmanager
def no_load_report() -> Iterator[None]:
    """For a caller that says itself which weights the files lacked."""

    def keeps(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(keeps)
    try:
        yield
    finally:
        logger.removeFilter(keeps)
