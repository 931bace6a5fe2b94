"""The errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

from trunkline._util.redact import scrub_error, scrubbed


class TrunklineError(ValueError):
    """Names the option, or the file and row, then what was found and what to do. It holds no secret."""

    def __init__(self, message: str = "") -> None:
        super().__init__(scrubbed(message))


class RewardError(TrunklineError):
    """A reward function raised, or returned something that is not one score per completion."""


class OutOfMemoryError(TrunklineError):
    """The work did not fit, even in its smallest batches."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the known name nearest to `name`, or nothing if none is close."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """As in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote inside a message. It loses its secrets on the way."""
    scrub_error(error)
    lines = scrubbed(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def require(extra: str, wanted_by: str) -> None:
    """An extra has the name of the module that it brings. That is looked for, and not imported."""
    if not find_spec(extra):
        raise TrunklineError(f"{wanted_by} needs: pip install 'trunkline[{extra}]'")
