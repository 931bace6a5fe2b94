"""Applies the `columns` option, which renames columns, selects nested fields, joins columns and hides them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trunkline.data.layouts.columns import KNOWN, Naming, fold, is_missing
from trunkline.data.layouts.values import native, structure, text
from trunkline.data.sources.record import BadRow

UNUSED = "unused"
_ABSENT = object()


@dataclass(frozen=True)
class Renamed:
    values: dict[str, Any]
    naming: Naming = field(default_factory=Naming)
    unused: dict[str, Any] = field(default_factory=dict)  # hidden from the layouts, but still given to the rewards


def with_text_keys(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {key if type(key) is str else str(key): value for key, value in values.items()}


def rename(row: dict[str, Any], renames: Mapping[str, str]) -> Renamed:
    """Applies all renames at once. A new name replaces any column with that name, and a nested field is copied."""
    if not renames:
        return Renamed(row)
    kept, paths, unused = dict(row), [], {}
    origins: dict[str, str] = {}
    sources: dict[str, list[Any]] = {}
    for old, new in renames.items():
        column, steps = _locate(row, old)
        if column is None or (value := _follow(row[column], steps, new)) is _ABSENT:
            continue
        if not steps:
            kept.pop(column, None)
        if new != UNUSED:
            sources.setdefault(new, []).append(value)
            origins.setdefault(fold(new), fold(column))
            paths += [fold(old)] if steps else []
            continue
        unused[column] = row[column]
        if column in kept:
            kept[column] = _without(kept[column], steps)
    # New context adds to the existing one.
    if "context" in sources and "context" in kept and origins["context"] != "context":
        sources["context"].insert(0, kept["context"])
    values = {key: value for key, value in kept.items() if key not in sources}
    values |= {new: _joined(found, new) for new, found in sources.items()}
    return Renamed(values, Naming(origins, tuple(paths), tuple(map(fold, row))), unused)


def has_source(row: dict[str, Any], name: str) -> bool:
    """Returns whether `name` is a column of the row, or a path into one."""
    column, steps = _locate(row, name)
    return column is not None and _follow(row[column], steps, UNUSED) is not _ABSENT


def _key(values: Mapping[Any, Any], name: str) -> Any:
    return name if name in values else next((key for key in values if fold(str(key)) == fold(name)), None)


def _locate(row: dict[str, Any], name: str) -> tuple[str | None, list[str]]:
    """Splits a path into its column and the steps below that. The column's own name may hold dots."""
    steps = name.split(".")
    for length in range(len(steps), 0, -1):
        if (column := _key(row, ".".join(steps[:length]))) is not None:
            return column, steps[length:]
    return None, []


def _follow(value: Any, steps: list[str], target: str) -> Any:
    """Returns the value at a path of keys and list positions. The items that `*` matches are joined line by line."""
    if not steps:
        return value
    value, keys = _step(value, steps[0])
    items = [found for key in keys if (found := _follow(value[key], steps[1:], target)) is not _ABSENT]
    return _joined(items, target, "\n") if items else _ABSENT


def _without(value: Any, steps: list[str]) -> Any:
    """Returns a copy of a value in which the field at a path is None."""
    if not steps:
        return None
    opened, keys = _step(value, steps[0])
    if not keys:
        return value
    copy: Any = dict(opened) if isinstance(opened, Mapping) else list(opened)
    for key in keys:
        copy[key] = _without(copy[key], steps[1:])
    return copy


def _step(value: Any, step: str) -> tuple[Any, list[Any]]:
    """Returns a value as a structure, and the keys or positions in it that one step of a path names."""
    with suppress(BadRow):  # text that holds no JSON has no fields
        value = structure(value, "")
    if isinstance(value, Mapping):
        return value, [] if (key := _key(value, step)) is None else [key]
    positions = range(len(value)) if isinstance(value, list) else range(0)
    return value, [at for at in positions if step in ("*", str(at), str(at - len(positions)))]


def _joined(found: list[Any], target: str, separator: str = "\n\n") -> Any:
    """Joins several values that have one name, as text if a layout reads that name, and otherwise as a list."""
    given = [value for value in map(native, found) if not is_missing(value, cells=True)]
    if len(found) == 1 or not given:
        return found[0]
    if len(given) == 1:
        return given[0]
    if fold(target) not in KNOWN:
        return given
    if all(isinstance(value, list | Mapping) for value in given):  # the turns of a conversation
        return [item for value in given for item in (value if isinstance(value, list) else [value])]
    return separator.join(text(value, f"each part of {target!r}", numbers=True) for value in given)
