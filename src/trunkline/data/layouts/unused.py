"""The columns that hold text which the model does not see, for the layout's name."""

import re
from collections.abc import Mapping
from typing import Any

from trunkline.data.layouts.columns import CONTENT, KNOWN, QUERIES, SYSTEMS, Columns, fold, is_blank
from trunkline.data.layouts.values import native

_NAMED = 8
_OF_A_PROMPT = {*QUERIES, *SYSTEMS, "history", "context", "passage", "choices", "options"}
_ABOUT_THE_ROW = re.compile(
    r"(.*_)?(id|uid|uuid|idx|index|url|source|split|category|lang|language|date|timestamp|reward|score|unused)"
    r"|meta(data)?"
)
_LETTER = re.compile(r"[^\W\d_]")


def not_using(row: Columns, used: list[dict[str, Any]]) -> str:
    """Leaves out copies of what is `used`, and the columns that only describe a row."""
    rest = {key: value for key, value in row.rest().items() if row.find(fold(key)) and _bears_text(fold(key), value)}
    return _note("not using", rest, used)


def not_in_prompt(row: Columns, prompt: Any) -> str:
    """Other columns are for the rewards, so only those that are usually part of a question are named."""
    rest = {key: value for key, value in row.rest().items() if fold(key) in _OF_A_PROMPT and row.find(fold(key))}
    return _note("not in the prompt:", rest, [{"prompt": prompt}])


def _note(label: str, rest: dict[str, Any], used: list[dict[str, Any]]) -> str:
    if not rest:
        return ""
    parts = [values[name] for values in used for name in CONTENT if name in values]
    texts = {part for part in parts if isinstance(part, str)}
    texts |= {item["content"] for part in parts if isinstance(part, list) for item in part if isinstance(item, dict)}
    names = [key[:60] for key, value in rest.items() if not _is_empty(value) and not _is_among(value, texts)]
    return f" ({label} {', '.join(names[:_NAMED])}{', ...' * (len(names) > _NAMED)})" if names else ""


def _is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, list | dict) and not value)


def _is_among(value: Any, texts: set[str]) -> bool:
    return isinstance(value, str | int | float) and str(value) in texts


def _bears_text(name: str, value: Any) -> bool:
    return name in KNOWN or name in _OF_A_PROMPT or (not _ABOUT_THE_ROW.fullmatch(name) and _has_words(value, depth=3))


def _has_words(value: Any, depth: int) -> bool:
    if isinstance(value, str):
        return _LETTER.search(value) is not None
    items = list(value.values()) if isinstance(value, Mapping) else native(value)
    return depth > 0 and isinstance(items, list) and any(_has_words(item, depth - 1) for item in items[:_NAMED])
