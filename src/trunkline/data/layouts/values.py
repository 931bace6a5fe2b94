"""Single values in the forms that files and frames give them."""

import ast
import json
import math
import re
import reprlib
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

from trunkline.data.sources.json_values import Decoder, complaint, too_deep
from trunkline.data.sources.record import MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, BadRow

_TRUTHS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_MAX_LITERAL_CHARS = 2**20
_NUMPY = re.compile(r"\}\s+\{'|[\[ ]array\(\[|^\[\s*-?\d+\s+-?\d")  # it prints no commas between items


def shown(value: Any) -> str:
    return reprlib.repr(value)[:80]


def native(value: Any) -> Any:
    """Arrays, tensors and tuples as lists, and their scalars as Python's."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def text(value: Any, what: str, *, numbers: bool = False) -> str:
    value = native(value)
    if numbers and (type(value) is int or (type(value) is float and math.isfinite(value))):
        return str(value)
    if not isinstance(value, str):
        raise BadRow(f"{what} must be text, and is {shown(value)}")
    if len(value) > MAX_ROW_CHARS:
        raise BadRow(TOO_LONG)
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError:
        raise BadRow(f"{what} is not valid Unicode: it holds half of a surrogate pair. Remove that escape") from None
    return value


def truth(value: Any, what: str, fix: str = "Write true or false") -> bool:
    value = native(value)
    found = _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None
    if found is None:
        raise BadRow(f"{what} is {shown(value)}, which is not true, false, yes, no, 1 or 0. {fix}")
    return found


def number(value: Any, what: str) -> float:
    value = native(value)
    try:
        if isinstance(value, str | Real) and math.isfinite(found := float(value)):
            return found
    except (ValueError, OverflowError):
        pass
    raise BadRow(f"{what} must be a number such as 0.5, and is {shown(value)}")


def structure(value: Any, what: str) -> Any:
    """A list or object, also where it was saved as JSON text or printed by Python."""
    if not isinstance(value, str):
        return native(value)
    try:
        return Decoder().whole(value)
    except json.JSONDecodeError as error:
        if (literal := _literal(value.strip())) is None:
            if _NUMPY.search(value):
                raise BadRow(
                    f"{what} is a list as NumPy prints it, which to_csv writes and may shorten. Save the data with "
                    "to_json or to_parquet instead"
                ) from None
            raise BadRow(f"{what} is text that is not JSON ({complaint(error)}). Mend it") from None
        return literal


def _literal(source: str) -> Any:
    if not source.startswith(("[", "{")) or len(source) > _MAX_LITERAL_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def sequence(value: Any, what: str) -> list[Any]:
    value = structure(value, what)
    if not isinstance(value, list):
        raise BadRow(f"{what} must be a list, and is {shown(value)}")
    return value


def mapping(value: Any, what: str) -> dict[str, Any]:
    value = structure(value, what)
    if not isinstance(value, Mapping):
        raise BadRow(f"{what} must be an object, and is {shown(value)}")
    return {str(key): item for key, item in value.items()}


def plain(value: Any, *, nulls: bool) -> Any:
    """A copy of nested data in Python's own types, without None-valued keys unless `nulls`."""
    if too_deep(value):
        raise BadRow(TOO_DEEP)

    def copy(item: Any) -> Any:
        item = native(item)
        if isinstance(item, Mapping):
            return {str(key): copy(inner) for key, inner in item.items() if nulls or inner is not None}
        return [copy(inner) for inner in item] if isinstance(item, list) else item

    return copy(value)
