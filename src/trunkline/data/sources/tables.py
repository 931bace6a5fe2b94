"""Rows of cells to records: finding the header, for text tables and workbooks alike."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from trunkline._util.notices import notice
from trunkline.data.sources.record import Reading, Record, listing
from trunkline.errors import TrunklineError, counted

HEAD_ROWS = 30


@dataclass(frozen=True)
class Line:
    cells: list[str]
    where: str
    fault: str | None = None
    spans: tuple[slice, ...] = ()  # of the cells that are merged side by side

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def known(self, reading: Reading) -> int:
        return len({cell.strip().lower() for cell in self.cells if len(cell) < 200 and reading.known(cell)})


def find_header(head: Sequence[Line], reading: Reading) -> int | None:
    """The index of the header among a table's first lines, below any title and notes."""
    filled = [line.filled for line in head]
    known = [line.known(reading) for line in head]
    found = [at for at in range(len(head)) if known[at] and _stands_out(filled, at, sure=known[at] >= 2)]
    for at in found:
        below = next((later for later in range(at + 1, len(head)) if filled[later]), None)
        # A title may hold a known name too. The real header is then the next line: wider, or set apart and fuller.
        if below not in found or not (filled[below] > filled[at] or (below > at + 1 and known[below] > known[at])):
            return at
    usual = Counter(width for width in filled if width).most_common(1)
    return next((at for at, width in enumerate(filled) if width >= min(usual[0][0], 2)), None) if usual else None


def _stands_out(filled: list[int], at: int, *, sure: bool) -> bool:
    """Whether a line could start a table, as opposed to being a row of one that starts above it."""
    as_wide = sum(width >= filled[at] for width in filled[:at])
    return as_wide <= sure or not filled[at - 1]


def read_table(lines: Iterable[Line], reading: Reading, *, ragged: bool, told: set[str]) -> Iterator[Record]:
    """`ragged` lines may leave out their last empty cells. `told` holds the notices of earlier passes."""
    lines = iter(lines)
    head = list(islice(lines, HEAD_ROWS))
    while head and not any(line.filled or line.fault for line in head):
        head = list(islice(lines, HEAD_ROWS))
    at = find_header(head, reading)
    for line in head if at is None else head[: at + 1]:
        if line.fault:
            raise TrunklineError(f"{line.where}: {line.fault}.")
    if at is None:
        return
    header, names = head[at], _names(head[at], reading)
    if any(line.filled for line in head[:at]) and header.where not in told:
        told.add(header.where)
        notice(f"{header.where} is taken as the header, and what is above it as a title.")
    for line in chain(head[at + 1 :], lines):
        if line.fault or (line.filled and line.cells != header.cells):  # joined files repeat their header
            yield _record(line, names, ragged)


def _names(header: Line, reading: Reading) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    shouted = "".join(names).isupper() and header.known(reading) > 0
    names = [name.lower() if shouted or reading.known(name) else name for name in names]
    for name, times in Counter(filter(None, names)).items():
        if times > 1:
            raise TrunklineError(f"{header.where}: {times} columns are named {name[:60]!r}. Give each its own name.")
    return names


def _record(line: Line, names: list[str], ragged: bool) -> Record:
    cells, fault = line.cells, line.fault
    if not fault and (any(cell.strip() for cell in cells[len(names) :]) or (len(cells) < len(names) and not ragged)):
        fix = "Give every column a header" if ragged else "Put quotes round a cell that holds a separator or line break"
        fault = f"the header has {counted(len(names), 'column')} and this row has {len(cells)}. {fix}"
    for span in line.spans:
        if len(merged := list(filter(None, names[span]))) > 1:
            fault = fault or f"one merged cell spans the columns {listing(merged)}. Unmerge it, or delete the row"
    if fault:
        return Record(None, line.where, fault)
    pairs = enumerate(zip(names, cells + [""] * (len(names) - len(cells)), strict=False), 1)
    return Record({name or f"column_{at}": cell for at, (name, cell) in pairs if name or cell}, line.where, cells=True)
