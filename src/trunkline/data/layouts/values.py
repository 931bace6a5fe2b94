"""Reads single values as text, numbers, booleans or structures, from the forms that files and frames use."""

import ast
import io
import json
import math
import re
import reprlib
import tokenize
import warnings
from collections.abc import Mapping
from decimal import Decimal
from itertools import pairwise
from numbers import Real
from typing import Any

from trunkline.data.sources.json_files import StrictDecoder, describe_json_error, too_deep
from trunkline.data.sources.record import MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, BadRow

_TRUTHS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_MAX_LITERAL_CHARS = 2**20
_NUMPY = re.compile(r"\}\s+\{'|[\[ ]array\(\[|^\[\s*-?\d+\s+-?\d|' +'|'\n '")  # NumPy prints no commas
_QUOTES_MEET = re.compile(r"""['"]\s+['"]""")
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # scripts with no spaces between words
_SENTENCE_END = re.compile(r"""[.!?\u3002\uff01\uff1f]["')]?\s*$""")


def shown(value: Any) -> str:
    return reprlib.repr(value)[:80]


def native(value: Any) -> Any:
    """Converts arrays, tensors and tuples to lists, and array scalars to Python scalars."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def text(value: Any, what: str, *, numbers: bool = False) -> str:
    value = native(value)
    if numbers and _is_number(value):
        return str(value)  # the readers' numbers print as the file spells them, such as 19.90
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


def _is_number(value: Any) -> bool:
    return type(value) is not bool and (
        isinstance(value, int) or (isinstance(value, float | Decimal) and math.isfinite(value))
    )


def is_prose(value: Any) -> bool:
    """Returns whether a value is or contains a sentence or longer text, and not just a name or a tag."""
    value = native(value)
    if isinstance(value, list | Mapping):
        return any(map(is_prose, value.values() if isinstance(value, Mapping) else value[:8]))
    if not isinstance(value, str):
        return False
    words = len(value[:400].split()) + len(_UNSPACED.findall(value[:400])) // 2
    return words >= 8 or (words >= 3 and _SENTENCE_END.search(value[-20:]) is not None)


def truth(value: Any, what: str, fix: str = "Write true or false") -> bool:
    value = native(value)
    spelling = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    if (found := _TRUTHS.get(re.sub(r"\.0+$", ".0", spelling))) is None:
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
    """Returns a list or object, also where it was printed by Python, or saved as JSON text once or more."""
    if not isinstance(value, str):
        return native(value)
    value = _parsed(value, what)
    return structure(value, what) if isinstance(value, str) and value.lstrip().startswith(("[", "{", '"')) else value


def cell_structure(value: Any, what: str, *, cells: bool, strict: bool = True) -> Any:
    """Returns a value that may be text or a structure. In a table, a structure is text that starts with a bracket."""
    if not (cells and isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return native(value)
    try:
        return structure(value, what)
    except BadRow:
        if strict:
            raise
        return value


def _parsed(value: str, what: str) -> Any:
    try:
        return StrictDecoder().whole(value)
    except json.JSONDecodeError as error:
        if (literal := _literal(value.strip())) is None:
            if _NUMPY.search(value):
                raise BadRow(
                    f"{what} is a list as NumPy prints it, which to_csv writes and may shorten. Save the data with "
                    "to_json or to_parquet instead"
                ) from None
            raise BadRow(f"{what} is text that is not JSON ({describe_json_error(error)}). Correct it") from None
        return literal


def _literal(source: str) -> Any:
    if not source.startswith(("[", "{")) or len(source) > _MAX_LITERAL_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return None if _QUOTES_MEET.search(source) and _has_adjacent_strings(source) else literal


def _has_adjacent_strings(source: str) -> bool:
    """Returns whether two string literals are adjacent. Python would misread NumPy's ['a' 'b'] as ['ab']."""
    kinds = (
        token.type for token in tokenize.generate_tokens(io.StringIO(source).readline) if token.type != tokenize.NL
    )
    return any(first == second == tokenize.STRING for first, second in pairwise(kinds))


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


def field_of(fields: Mapping[str, Any], *names: str) -> Any:
    """Returns the value under the first of `names` that has one, or None."""
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def plain(value: Any, *, nulls: bool) -> Any:
    """Copies nested data into built-in types. Keys whose value is None are dropped unless `nulls` is set."""
    if too_deep(value):
        raise BadRow(TOO_DEEP)

    def copy(item: Any) -> Any:
        item = native(item)
        if isinstance(item, Mapping):
            return {str(key): copy(inner) for key, inner in item.items() if nulls or inner is not None}
        # Drop the spelling, which a template could print but no checksum of the rows covers.
        if isinstance(item, float):
            return float(item)
        return [copy(inner) for inner in item] if isinstance(item, list) else item

    return copy(value)
