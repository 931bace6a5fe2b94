"""Reads JSON and JSON Lines strictly, one row at a time. The content decides which of the two a file is."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from typing import IO, Any

from trunkline._util.notices import warn
from trunkline.data.sources.frames import saved_frame
from trunkline.data.sources.numbers import parse_float
from trunkline.data.sources.record import (
    MAX_DEPTH,
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    ReadContext,
    Record,
    listing,
)
from trunkline.data.sources.splits import choose, is_ambiguous, split_of
from trunkline.data.sources.text import TextFile
from trunkline.errors import TrunklineError

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_CHUNK = 2**18
_NESTED = "/"  # joins the keys on the way to a list inside another object


def starts_with_json(head: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"[^\n]*"\s*:', head[:2000]) is not None


def json_reader(file: TextFile, reading: ReadContext) -> Callable[[], Iterator[Record]]:
    """Returns a function that starts a pass over the file.

    If one object wraps the rows, its lists are chosen and reported in the first pass only.
    """
    chosen: list[str] = []

    def read() -> Iterator[Record]:
        nonlocal chosen
        records = _lines(file) if _a_row_per_line(file.head()) else _documents(file)
        first = list(islice(records, 2))
        whole: Any = first[0].values if len(first) == 1 else None
        if rows := saved_frame(whole, reading):
            yield from (Record(row, f"{file.name}, row {number}") for number, row in enumerate(rows, 1))
        elif lists := _wrapped(whole, reading):
            chosen = chosen or _choose_lists(lists, file.name, reading)
            shared = {key: value for key, value in whole.items() if reading.is_context(key, value)}
            for key in chosen:
                place = f"{file.name}, list {key!r}" if len(lists) > 1 else file.name
                for number, row in enumerate(lists[key], 1):
                    yield Record(_with_context(row, shared), f"{place}, row {number}", part=key)
        else:
            yield from chain(first, records)

    return read


def _a_row_per_line(head: str) -> bool:
    lines = (line for line in head.split("\n") if line.strip())
    first, second = next(lines, "").strip(), next(lines, "")
    if not first.startswith(("[", "{")):
        return True
    if first.startswith("{") and not second:  # one line, which may be longer than the head
        return True
    try:
        StrictDecoder().whole(first)
    except json.JSONDecodeError:  # a broken first row, or the start of a document
        return first.startswith("{") and not first.endswith(("[", "{")) and second.lstrip().startswith("{")
    except BadRow:
        pass
    return bool(second) or first.startswith("{")


def _wrapped(value: Any, reading: ReadContext) -> dict[str, list[Any]]:
    """Returns the lists in a wrapper such as {"version": 2, "data": [...]}, or one with a list for each split."""
    if not isinstance(value, dict) or any(reading.known(key) for key in value):
        return {}
    lists = dict(_lists_in({key: item for key, item in value.items() if not reading.is_context(key, item)}))
    has_rows = any(isinstance(lists[key][0], dict) or split_of(key) for key in lists if _NESTED not in key)
    return lists if has_rows else {}


def _with_context(row: Any, shared: dict[str, Any]) -> Any:
    if not (shared and isinstance(row, dict)):
        return row
    return shared | row | {key: [value, row[key]] for key, value in shared.items() if key in row}


def _lists_in(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _lists_in(item, f"{prefix}{key}{_NESTED}")
        elif isinstance(item, list) and item:
            yield prefix + key, item


def _choose_lists(lists: dict[str, list[Any]], name: str, reading: ReadContext) -> list[str]:
    """Chooses the lists to read. Several candidates are an error, unless their names identify the splits."""
    sizes = {len(items) for items in lists.values() if isinstance(items[0], dict)}
    possible = [key for key, items in lists.items() if split_of(key) or _could_be_rows(key, items, sizes, reading)]
    if is_ambiguous(possible, reading):
        raise TrunklineError(
            f"{name} has several lists that could hold rows: {listing(possible)}. Choose with {reading.split_option}, "
            f"as in {possible[0][:60]!r} or {'+'.join(possible[:2])[:120]!r}."
        )
    if others := [key for key in lists if key not in possible]:
        warn(f"{name}: not reading the lists {listing(others, 5)}, which do not look like rows.")
    return choose(possible, name, reading)


def _could_be_rows(key: str, items: list[Any], sizes: set[int], reading: ReadContext) -> bool:
    """Returns whether a list could hold rows.

    Tags, label names and lists inside a metadata object cannot. A list with one item for each row can.
    """
    if _NESTED in key and key not in reading.asked_splits:
        return any(isinstance(item, dict) and any(map(reading.known, item)) for item in items)
    is_parallel = len(items) in sizes and len(items) > 1
    return is_parallel or any(isinstance(item, dict | list) or " " in str(item) for item in items)


class StrictDecoder:
    """A JSON decoder that keeps the spelling of floats, and reports repeated keys and excessive nesting."""

    def __init__(self) -> None:
        self._repeated: str | None = None
        self._json = json.JSONDecoder(object_pairs_hook=self._object, parse_float=parse_float, strict=False)

    def at(self, text: str, start: int) -> tuple[Any, int, str | None]:
        """Returns the value at `start`, its end, and any problem with it. Raises if the end cannot be found."""
        self._repeated = None
        try:
            value, end = self._json.raw_decode(text, start)
        except RecursionError:
            raise BadRow(TOO_DEEP) from None
        except json.JSONDecodeError:
            raise
        except ValueError:
            raise BadRow("a number has thousands of digits. Put it in quotes") from None
        if self._repeated is not None:
            return None, end, f"the key {self._repeated[:60]!r} is given twice in one object. Keep one"
        brackets = text.count("[", start, end) + text.count("{", start, end)
        return value, end, TOO_DEEP if brackets > MAX_DEPTH and too_deep(value) else None

    def whole(self, text: str) -> Any:
        """Returns the single value in `text`. Raises `json.JSONDecodeError` or `BadRow`."""
        value, end, problem = self.at(text, len(text) - len(text.lstrip()))
        if text[end:].strip() not in ("", ","):
            raise json.JSONDecodeError("More text follows the value", text, end)
        if problem:
            raise BadRow(problem)
        return value

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs):
            self._repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        return values


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not nested:
            return False
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    return True


def describe_json_error(error: json.JSONDecodeError) -> str:
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20].strip()
    return f"{error.msg.removesuffix(' at').removesuffix(' starting')}, near {near!r}"


def _lines(file: TextFile) -> Iterator[Record]:
    decoder = StrictDecoder()
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        values, problem = None, file.problem_in(line)
        try:
            values = None if problem else decoder.whole(line.rstrip())
        except json.JSONDecodeError as error:
            problem = f"not JSON ({describe_json_error(error)}). Each line must be one object"
        except BadRow as error:
            problem = str(error)
        yield Record(values, f"{file.name}, line {number}", problem)


def _documents(file: TextFile) -> Iterator[Record]:
    """Yields the items of arrays, and consecutive objects, with any whitespace between them."""
    with file.open() as stream:
        scanner = _Scanner(file, stream)
        while char := scanner.peek():
            if char == "[":
                yield from scanner.items()
            else:
                yield scanner.value()
            scanner.skip(",")


class _Scanner:
    """Reads JSON values from a stream, keeping little more than the current row in memory."""

    def __init__(self, file: TextFile, stream: IO[str]) -> None:
        self._file, self._stream, self._decoder = file, stream, StrictDecoder()
        self._text = ""
        self._at = 0  # the position in `_text`
        self._line = 1
        self._numbers = count(1)

    def peek(self) -> str:
        """Returns the next character that is not whitespace, or "" at the end."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._fill():
                return ""
        self._move(match.start())
        return match[0]

    def skip(self, char: str) -> bool:
        found = self.peek() == char
        if found:
            self._at += 1
        return found

    def items(self) -> Iterator[Record]:
        self.skip("[")
        while not self.skip("]"):
            if not self.peek():
                raise self._broken("the file ends before its closing ], so it may be cut short. Copy it again")
            yield self.value()
            if not self.skip(",") and self.peek() not in ("]", ""):
                raise self._broken("not JSON. Put a comma between the rows")

    def value(self) -> Record:
        values, end, problem = self._decode()
        problem = self._file.problem_in(self._text[self._at : end]) or problem
        record = Record(values, f"{self._file.name}, line {self._line}, row {next(self._numbers)}", problem)
        self._move(end)
        return record

    def _decode(self) -> tuple[Any, int, str | None]:
        while True:
            try:
                found = self._decoder.at(self._text, self._at)
                if found[1] < len(self._text) or not self._fill():
                    return found
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut_off and self._fill()):
                    self._move(error.pos)
                    raise self._broken(f"not JSON ({describe_json_error(error)}). Correct the file there") from None
            except BadRow as error:
                raise self._broken(str(error)) from None

    def _fill(self) -> bool:
        """Reads more text, and returns whether there was any.

        The window doubles, so a long row is decoded few times.
        """
        held = len(self._text) - self._at
        if held > MAX_ROW_CHARS:
            raise self._broken(TOO_LONG)
        if more := self._stream.read(min(max(held, _CHUNK), MAX_ROW_CHARS + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _broken(self, cause: str) -> TrunklineError:
        return TrunklineError(f"{self._file.name}, line {self._line}: {cause}.")
