"""The errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

from trunkline._util.redact import redact_error, redact_text


class TrunklineError(ValueError):
    """An error that the user can fix. Secrets are redacted from its message.

    The message names the option, or the file and row, then says what was found and what to do.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_text(message))


class RewardError(TrunklineError):
    """A reward function raised an exception, timed out, or did not return one score for each completion."""


class OutOfMemoryError(TrunklineError):
    """The work did not fit in memory, even in its smallest batches."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the known name closest to `name`, or "" if none is close."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Formats a count with its noun, as in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_line(error: BaseException) -> str:
    """Returns an exception's type and first line, to quote in a message.

    Secrets are redacted from the result, and also from `error` itself, which a traceback may print later.
    """
    redact_error(error)
    lines = redact_text(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def require(extra: str, wanted_by: str) -> None:
    """Raises an error if the optional dependency `extra` is not installed, without importing it.

    Each extra has the same name as the module that it installs. `wanted_by` names the feature that needs it.
    """
    if not find_spec(extra):
        raise TrunklineError(f"{wanted_by} needs: pip install 'trunkline[{extra}]'")
