"""Reads Excel workbooks. Every cell becomes text, as in the sheet's CSV export."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import Element, iterparse

from trunkline._util.notices import warn
from trunkline.data.sources.numbers import FormattedNumber, formatted
from trunkline.data.sources.record import ReadContext, Record, listing
from trunkline.data.sources.splits import choose, is_ambiguous
from trunkline.data.sources.tables import HEAD_ROWS, Line, read_table
from trunkline.data.sources.text import open_bytes
from trunkline.errors import TrunklineError, first_line

MAX_UNPACKED_BYTES = 2**31
_MAX_SHEET_ROWS = 2**20  # Excel's own limit
_NOTES = re.compile(r"\b(notes?|read ?me|about|info|cover|legend|guidelines|metadata|summary)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Merge:
    """A range of merged cells. Rows and columns count from 1, and the ends are inclusive."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass
class SheetLayout:
    """The merged cells and uncalculated formulas of one sheet."""

    merges: dict[int, list[Merge]] = field(default_factory=dict)  # by their top row
    uncalculated: dict[int, str] = field(default_factory=dict)  # the first uncalculated cell in each row


class Workbook:
    """An xlsx file. Its sheets are chosen, scanned and reported in the first pass only."""

    def __init__(self, path: Path, name: str, reading: ReadContext) -> None:
        self._path, self._name, self._reading = path, name, reading
        self._layouts: dict[str, SheetLayout] = {}  # of the chosen sheets, by title
        self._reported: set[str] = set()

    def records(self) -> Iterator[Record]:
        name, reading = self._name, self._reading
        try:
            with open_bytes(self._path) as stream, closing(_load(stream, name)) as book:
                self._layouts = self._layouts or {
                    title: _layout(book[title], stream) for title in _choose(book.worksheets, name, reading)
                }
                for title, layout in self._layouts.items():
                    for record in read_table(
                        _lines(book[title], name, layout), reading, ragged=True, reported=self._reported
                    ):
                        yield replace(record, part=title)
        except TrunklineError:
            raise
        except Exception as error:  # openpyxl passes on whatever zipfile and the XML parser raise
            raise TrunklineError(
                f"{name} is not a valid workbook ({first_line(error)}). Save it again as xlsx."
            ) from error


def _load(stream: IO[bytes], name: str) -> Any:
    import openpyxl

    parts = zipfile.ZipFile(stream).infolist()
    if not any(part.filename.startswith("xl/") for part in parts):
        raise TrunklineError(f"{name} is a zip archive and not an xlsx workbook. Unpack it, or export it as CSV.")
    if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
        raise TrunklineError(f"{name} unpacks to more than the limit of 2 GiB. Export it as CSV.")
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
        return openpyxl.load_workbook(stream, read_only=True, data_only=True)


def _layout(sheet: Any, stream: IO[bytes]) -> SheetLayout:
    archive = zipfile.ZipFile(stream)
    settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""
    with sheet._get_source() as xml:
        return read_layout(xml, zero_is_placeholder=re.search(rb'fullCalcOnLoad="(1|true)"', settings) is not None)


def _choose(sheets: list[Any], name: str, reading: ReadContext) -> list[str]:
    """Chooses the sheets to read. Several candidates are an error, unless their names identify the splits."""
    if wanted := reading.options.dataset_sheet:
        titles = {sheet.title.strip().lower(): sheet.title for sheet in sheets}
        if missing := [title for title in wanted.split("/") if title.strip().lower() not in titles]:
            raise TrunklineError(f"{name} has no sheet {missing[0]!r}, only {listing(titles.values())}.")
        return [titles[title.strip().lower()] for title in wanted.split("/")]
    heads = {sheet.title: _head(sheet, name) for sheet in sheets}
    filled = [sheet for sheet in sheets if heads[sheet.title]]
    visible = [sheet for sheet in filled if sheet.sheet_state == "visible"] or filled or sheets[:1]
    tables = _tables({sheet.title: heads[sheet.title] for sheet in visible}, reading)
    if others := [sheet.title for sheet in filled if sheet.title not in tables]:
        warn(f"{name}: not reading the sheets {listing(others)}, which are hidden or hold no table. See dataset_sheet.")
    if is_ambiguous(tables, reading):
        raise TrunklineError(
            f"{name} has data on the sheets {listing(tables)}. Choose with dataset_sheet, as in {tables[0]!r} or "
            f"{'/'.join(tables[:2])!r}."
        )
    return choose(tables, name, reading)


def _head(sheet: Any, name: str) -> list[Line]:
    return list(islice((line for line in _lines(sheet, name, SheetLayout()) if line.filled), HEAD_ROWS))


def _tables(heads: dict[str, list[Line]], reading: ReadContext) -> list[str]:
    """Returns the sheets with a known header, and equally wide ones, which may continue them under any or no header."""
    known = {title: max((line.known(reading) for line in head), default=0) for title, head in heads.items()}
    width = max(known.values())
    if not width:
        return list(heads)

    def is_table(title: str) -> bool:
        is_wide = sum(line.filled >= width for line in heads[title]) >= 2
        return known[title] == width or (not _NOTES.search(title) and (is_wide or known[title] > 0))

    return list(filter(is_table, heads))


def _lines(sheet: Any, name: str, layout: SheetLayout) -> Iterator[Line]:
    """Yields a sheet's rows. A vertically merged cell is repeated in each of its rows."""
    sheet.reset_dimensions()  # some programs state a size that leaves rows out
    merged: list[tuple[Merge, str]] = []  # the merges that cover this row, with their text
    for number, cells in enumerate(sheet.iter_rows(), 1):
        where = f"{name}, sheet {sheet.title!r}, row {number}"
        if number > _MAX_SHEET_ROWS:
            raise TrunklineError(f"{where}: no workbook has so many rows. Save it again as xlsx.")
        texts, problem = [_text(cell) for cell in cells], _row_problem(cells, layout.uncalculated.get(number))
        merged = [(merge, text) for merge, text in merged if merge.bottom >= number]
        starting = (merge for merge in layout.merges.get(number, ()) if merge.left <= len(texts))
        merged += [(merge, texts[merge.left - 1]) for merge in starting]
        if any(text.strip() for text in texts):  # an empty row only makes the row above it taller
            for merge, text in merged:
                texts += [""] * (merge.left - len(texts))
                texts[merge.left - 1] = text
        spans = tuple(slice(merge.left - 1, merge.right) for merge, text in merged if text and merge.right > merge.left)
        yield Line(texts, where, problem, spans)


def _row_problem(cells: Any, uncalculated: str | None) -> str | None:
    if uncalculated:
        return (
            f"cell {uncalculated} holds a formula with no saved value. Recalculate the workbook in a spreadsheet "
            "program and save it, or store the cell as text"
        )
    failed = next((cell for cell in cells if cell.data_type == "e"), None)
    return failed and f"cell {failed.coordinate} holds the error {failed.value}. Correct its formula"


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        text = formatted(value, cell.number_format or "General")
        return text if cell.number_format == "General" else FormattedNumber(text, value)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return re.sub(r"(_x000D_|\r)\n?", "\n", str(value))


def read_layout(xml: IO[bytes], zero_is_placeholder: bool) -> SheetLayout:
    """Scans a sheet's XML for merged cells and for formulas with no saved value.

    `zero_is_placeholder` is for XlsxWriter, which saves 0 for every formula and marks the workbook to be calculated on
    opening.
    """
    from openpyxl.utils import get_column_letter, range_boundaries

    layout, row = SheetLayout(), 0
    for _, element in iterparse(xml):
        tag = element.tag.rpartition("}")[2]
        if tag == "row":
            row = int(float(element.get("r", row + 1)))
            for column, cell in enumerate(element, 1):
                if _is_uncalculated(cell, zero_is_placeholder):
                    layout.uncalculated.setdefault(row, cell.get("r") or f"{get_column_letter(column)}{row}")
            element.clear()
        elif tag == "mergeCell":
            merge = Merge(*range_boundaries(element.attrib["ref"]))
            layout.merges.setdefault(merge.top, []).append(merge)
    return layout


def _is_uncalculated(cell: Element, zero_is_placeholder: bool) -> bool:
    namespace = cell.tag.removesuffix("c")
    if cell.find(f"{namespace}f") is None or cell.get("t") == "inlineStr":
        return False
    saved = cell.findtext(f"{namespace}v")
    if cell.get("t") == "str":  # a text formula may have an empty result
        return saved is None
    return not saved or (zero_is_placeholder and saved == "0")
