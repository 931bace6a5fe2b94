"""Care in writing: a full disk or a read-only folder becomes a message, and what is in the way is kept."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError

from trunkline.errors import TrunklineError, first_line

T = TypeVar("T")


@contextmanager
def writing(what: str | Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # tokenizers raises a bare Exception, with Rust's words for the system's error.
        from_rust = type(error) is Exception and re.search(r"\(os error \d+\)", str(error))
        if not (isinstance(error, OSError | SafetensorError) or from_rust):
            raise
        check = "Check the disk's free space and the folder's permissions."
        raise TrunklineError(f"Cannot write {what} ({first_line(error)}). {check} {advice}".strip()) from error


def on_disk(what: str | Path, advice: str, work: Callable[[], T]) -> T:
    """`writing`, for work that is handed to the ranks."""
    with writing(what, advice):
        return work()


def spare_folder(folder: Path) -> Path:
    """A new name in `folder`, for what is moved out of the way."""
    return next(home for number in count(1) if not os.path.lexists(home := folder / f"earlier-{number}"))


def set_aside(folder: Path, names: Sequence[str]) -> Path:
    """Returns where they are now."""
    (home := spare_folder(folder)).mkdir()
    for name in names:
        (folder / name).rename(home / name)
    return home
