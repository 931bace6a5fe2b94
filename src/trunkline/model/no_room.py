"""Explains running out of memory before the first step, when no smaller batch would help."""

from collections.abc import Iterator
from contextlib import contextmanager

from trunkline.errors import OutOfMemoryError, TrunklineError, first_line
from trunkline.model.memory import is_out_of_memory


@contextmanager
def room_for(what: str) -> Iterator[None]:
    """Reports a failed allocation while `what` is loaded or probed. It also serves as a decorator."""
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) or isinstance(error, OutOfMemoryError)):
            raise
        detail = "" if isinstance(error, OutOfMemoryError) else f" ({first_line(error)})"
        raise TrunklineError(
            f"Out of memory while loading {what}{detail}. Free the device, or try load_in_4bit or a "
            "smaller model. For a training run, `trunkline check` shows the memory that it needs, and what to change."
        ) from error
