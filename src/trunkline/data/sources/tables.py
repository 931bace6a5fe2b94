"""Turns rows of cells into records, for CSV and TSV files and for workbooks."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from trunkline._util.notices import notice
from trunkline.data.sources.record import MAX_ROW_CHARS, TOO_LONG, ReadContext, Record, listing
from trunkline.data.sources.text import TextFile
from trunkline.errors import TrunklineError, counted

HEAD_ROWS = 30
_DECLARED = re.compile(r'"?sep=([^"\n\r\w])"?[,;\t]*\n', re.IGNORECASE)
_QUOTES = 'Close the cell with a quote, and write a quote inside it as ""'


@dataclass(frozen=True)
class Line:
    cells: list[str]
    where: str
    problem: str | None = None
    spans: tuple[slice, ...] = ()  # the ranges of cells that are merged horizontally

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def known(self, reading: ReadContext) -> int:
        return len({cell.strip().lower() for cell in self.cells if len(cell) < 200 and reading.known(cell)})


def find_header(head: Sequence[Line], reading: ReadContext) -> int | None:
    """Returns the index of the header among a table's first lines, below any title and notes."""
    filled = [line.filled for line in head]
    known = [line.known(reading) for line in head]
    found = [at for at in range(len(head)) if known[at] and _stands_out(filled, at, sure=known[at] >= 2)]
    for at in found:
        below = next((later for later in range(at + 1, len(head)) if filled[later]), None)
        # A title may contain a known name too. The real header is then the next line, which is either wider, or follows
        # a blank line and has more known names.
        if below not in found or not (filled[below] > filled[at] or (below > at + 1 and known[below] > known[at])):
            return at
    usual = Counter(width for width in filled if width).most_common(1)
    return next((at for at, width in enumerate(filled) if width >= min(usual[0][0], 2)), None) if usual else None


def _stands_out(filled: list[int], at: int, *, sure: bool) -> bool:
    """Returns whether a line could be a header, and not a row of a table that starts above it."""
    as_wide = sum(width >= filled[at] for width in filled[:at])
    return as_wide <= (1 if sure else 0) or not filled[at - 1]


def read_table(lines: Iterable[Line], reading: ReadContext, *, ragged: bool, reported: set[str]) -> Iterator[Record]:
    """Yields a record for each line below the header.

    `ragged` lines may omit their last empty cells. `reported` holds the notices that earlier passes gave.
    """
    lines = iter(lines)
    head = list(islice(lines, HEAD_ROWS))
    while head and not any(line.filled or line.problem for line in head):
        head = list(islice(lines, HEAD_ROWS))
    at = find_header(head, reading)
    for line in head if at is None else head[: at + 1]:
        if line.problem:
            raise TrunklineError(f"{line.where}: {line.problem}.")
    if at is None:
        return
    header, names = head[at], _names(head[at], reading)
    if any(line.filled for line in head[:at]) and header.where not in reported:
        reported.add(header.where)
        notice(f"{header.where} is taken as the header, and what is above it as a title.")
    for line in chain(head[at + 1 :], lines):
        if line.problem or (line.filled and line.cells != header.cells):  # concatenated files repeat their header
            yield _record(line, names, ragged)


def _names(header: Line, reading: ReadContext) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    all_capitals = "".join(names).isupper() and header.known(reading) > 0
    names = [name.lower() if all_capitals or reading.known(name) else name for name in names]
    for name, times in Counter(filter(None, names)).items():
        if times > 1:
            raise TrunklineError(f"{header.where}: {times} columns are named {name[:60]!r}. Give each its own name.")
    return names


def _record(line: Line, names: list[str], ragged: bool) -> Record:
    cells, problem = line.cells, line.problem
    if not problem and (any(cell.strip() for cell in cells[len(names) :]) or (len(cells) < len(names) and not ragged)):
        fix = (
            "Give every column a header" if ragged else "Put quotes around a cell that holds a separator or line break"
        )
        problem = f"the header has {counted(len(names), 'column')} and this row has {len(cells)}. {fix}"
    for span in line.spans:
        if len(merged := list(filter(None, names[span]))) > 1:
            problem = problem or f"one merged cell spans the columns {listing(merged)}. Unmerge it, or delete the row"
    if problem:
        return Record(None, line.where, problem)
    pairs = enumerate(zip(names, cells + [""] * (len(names) - len(cells)), strict=False), 1)
    return Record({name or f"column_{at}": cell for at, (name, cell) in pairs if name or cell}, line.where, cells=True)


@dataclass(frozen=True)
class Dialect:
    """How a delimited file separates its cells, with the evidence for that guess."""

    separator: str
    spaced: bool = False  # a space follows each separator, and is not part of the cell
    known: int = 0  # how many of the header's names a layout reads
    width: int = 0  # the number of header cells, or 0 if the lines below have another number
    above: int = 0  # the number of non-empty lines before the header
    below: int = 0  # the number of non-empty lines that were inspected after it


def sniff(file: TextFile, reading: ReadContext, usual: str) -> Dialect:
    """Guesses the separator.

    The best one gives a valid table earliest in the file, then the most known names, then the most columns. `usual`
    wins a tie.
    """
    head = file.head()
    declared = _DECLARED.match(head)
    separators = declared[1] if declared else dict.fromkeys(usual + ",\t;|")
    trials = [_trial(file, head, separator, reading) for separator in separators]
    return max(trials, key=_score)


def _score(dialect: Dialect) -> tuple[int, ...]:
    is_table = bool(dialect.known and dialect.width)
    return is_table, -dialect.above if is_table else 0, dialect.known, dialect.width


def _trial(file: TextFile, head: str, separator: str, reading: ReadContext) -> Dialect:
    lines: list[Line] = []
    with suppress(TrunklineError):  # the head may end inside a cell
        for line in islice(split(file, io.StringIO(head), Dialect(separator)), HEAD_ROWS):
            lines.append(line)
    if (at := find_header(lines, reading)) is None:
        return Dialect(separator)
    header = lines[at]
    below = [line for line in lines[at + 1 :] if line.filled]
    even = below and all(len(line.cells) == len(header.cells) for line in below) and header.filled > 1
    spaced = header.filled > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    starts = [cell[0] for line in below for cell in line.cells[1:] if cell]
    spaced = spaced and 2 * starts.count(" ") >= len(starts)  # some programs put none before a quote
    above = sum(bool(line.filled) for line in lines[:at])
    return Dialect(separator, spaced, header.known(reading), len(header.cells) if even else 0, above, len(below))


def split(file: TextFile, texts: Iterable[str], dialect: Dialect) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    taken: list[str] = []
    number, size = 1, 0

    def feed() -> Iterator[str]:
        nonlocal size
        for text in texts:
            taken.append(text)
            if (size := size + len(text)) > MAX_ROW_CHARS:
                raise TrunklineError(f"{file.name}, line {number}: {TOO_LONG}, or close its open quote.")
            yield text

    reader = csv.reader(feed(), delimiter=dialect.separator, skipinitialspace=dialect.spaced, strict=True)
    while True:
        where = f"{file.name}, line {number}"
        try:
            line = Line(next(reader), where, file.problem_in("".join(taken)))
        except StopIteration:
            return
        except csv.Error:
            line = _misquoted(file, taken, where, dialect)
        if dialect.separator == "\t" and _could_be_rows(taken, len(line.cells)):
            raise TrunklineError(
                f"{where}: a quote makes {len(taken)} lines one row, yet each has all the columns of a row of its own. "
                'If they are rows, put quotes around each cell that has one, and write it as "". If not, save the file '
                "as CSV or JSON Lines."
            )
        if number > 1 or not _DECLARED.match(taken[0]):
            yield line
        number, size = number + len(taken), 0
        taken.clear()


def _could_be_rows(taken: list[str], width: int) -> bool:
    """Returns whether lines that a quote joined could each be a row, since many programs write TSV without quoting.

    A line that starts with a tab is treated as indented text.
    """
    if len(taken) == 1 or width < 2:
        return False
    lines = [text for text in taken if text.strip()]
    return len(lines) > 1 and all(text.count("\t") == width - 1 for text in lines) and _unindented(lines[1:])


def _unindented(lines: list[str]) -> bool:
    return any(text.lstrip('"')[:1] != "\t" for text in lines)


def _misquoted(file: TextFile, taken: list[str], where: str, dialect: Dialect) -> Line:
    if len(taken) > 1:  # the start of the next row cannot be found
        raise TrunklineError(f"{where}: a quote opens a cell in this row, and is not closed properly. {_QUOTES}.")
    if dialect.separator == "\t":  # many programs write TSV with no quoting, so a quote is just a character
        return Line(taken[0].rstrip("\n").split("\t"), where, file.problem_in(taken[0]))
    return Line([], where, f"a quoted cell is not closed properly. {_QUOTES}")
