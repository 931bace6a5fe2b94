"""Adds passages, tables and options that have their own columns to the prompt."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from trunkline.data.layouts.choices import choice_columns, read_choices
from trunkline.data.layouts.columns import (
    CHOICES,
    CHOSEN,
    NOT_PROMPT,
    REPLIES,
    Columns,
    fold,
    is_context,
    is_missing,
    meaning,
)
from trunkline.data.layouts.values import cell_structure, native, plain, text
from trunkline.data.sources.record import BadRow

_STARTER = "starter_code"  # goes after the question, as options do
_ALWAYS_TEXT = ("context", "passage", "body")  # but a `document` or a `table` column may hold only a name
_REFERENCE = re.compile(r"\w+://\S+|(?=.*(\d|\w[./_]\w))[\w./-]+", re.ASCII)
_TEXT_KEYS = ("text", "content", "contents", "page_content", "sentences", "snippet")


def is_reference(value: Any) -> bool:
    """Returns whether a value only refers to a text, as a number, an id, a URL or a file name does."""
    if isinstance(value, list):
        return all(isinstance(item, str) and is_reference(item) for item in value)
    if isinstance(value, str):
        return len(value) < 300 and _REFERENCE.fullmatch(value.strip()) is not None
    return not isinstance(value, Mapping)


def holds(whole: str, part: str) -> bool:
    """Returns whether `part` occurs in `whole`, ignoring differences in whitespace.

    A short part must be whole words.
    """
    whole, part = " ".join(whole.split()), " ".join(part.split())
    return part in whole and (len(part) > 30 or re.search(rf"(?<!\w){re.escape(part)}(?!\w)", whole) is not None)


def context_columns(row: Columns) -> list[str]:
    """Returns the row's context columns that no layout has read yet, in the row's order."""
    return [name for name in row.untaken if is_context(name) and _gives_context(row, name)]


def _gives_context(row: Columns, name: str) -> bool:
    if name in row.named:
        return True
    value = native(row.peek(name))
    return not row.has_named_fields(name) and (
        (name in _ALWAYS_TEXT and isinstance(value, str)) or not is_reference(value)
    )


def take_context(row: Columns, prompt: str, *, named_only: bool = False) -> list[str]:
    """Takes the context columns, and returns the passages among them that `prompt` lacks."""
    passages: list[str] = []
    for name in context_columns(row):
        if name in row.named or not named_only:
            found = _passages_of(row, name)
            if not all(holds(prompt, item) or item in passages for item in found):
                _refuse_reply_as_context(row, name, found)
                passages += found
            _remark_on_fields(row, name, joined(*found))
            row.take(name)
    return passages


def _refuse_reply_as_context(row: Columns, name: str, passages: list[str]) -> None:
    """Rejects a context that the reply repeats.

    A `story` or a `body` may be the column that the reply was made from, and would leak the reply into the prompt.
    """
    if name in row.named or "context" in name or "passage" in name:
        return
    for column in filter(row.find, (*REPLIES, "completion", *CHOSEN)):
        if isinstance(reply := row.peek(column), str) and all(holds(reply, passage) for passage in passages):
            raise BadRow(
                f"{name!r} may be part of the prompt, but {column!r} repeats it. {columns_hint(row.key(name))}"
            )


def columns_hint(path: str) -> str:
    target = "choices" if re.search("choice|option|candidate|ending", path.lower()) else "context"
    inside, outside = (shlex.quote(f"{path[:80]}={name}") for name in (target, "unused"))
    return f"Add it to the prompt with --columns {inside}, or leave it out with --columns {outside}"


def _remark_on_fields(row: Columns, name: str, written: str) -> None:
    """Records the text fields of a context that were left out of the prompt, such as a passage's `author`."""
    value = cell_structure(row.peek(name), repr(name), cells=row.cells, strict=False)
    fields = value[0] if isinstance(value, list) and value else value
    if isinstance(fields, Mapping) and not written.startswith("{"):
        firsts = {key: item[0] if isinstance(item, list) and item else item for key, item in fields.items()}
        absent = [key for key, item in firsts.items() if isinstance(item, str) and item.strip() not in written]
        if absent:
            row.remarks.append(f"{name} without its {' and '.join(str(key)[:60] for key in absent[:8])}")


def take_choices(row: Columns, prompt: str, *, named_only: bool = False) -> list[str]:
    """Takes the starter code and the options, which follow a question, and returns those that `prompt` lacks."""
    parts = []
    if not named_only and row.find(_STARTER):
        code = text(row.take(_STARTER), repr(_STARTER))
        if not holds(prompt, code):
            parts.append(code)
    names = choice_columns(row)
    if names and not row.is_taken(names[0]) and (names[0] in row.named or not named_only):
        choices = read_choices(row)
        row.shows_choices = True
        if choices and not choices.are_in(prompt):
            parts.append(choices.lines)
        for name in names:
            row.take(name)
    return parts


def add_named(row: Columns, values: dict[str, Any]) -> dict[str, Any]:
    """Adds the columns that the user has named `context` or `choices` to a prompt that is otherwise used as given."""
    key = next((key for key in ("prompt", "messages", "text") if key in values), None)
    if key is None or not row.named:
        return values
    content = values[key]
    whole = content if isinstance(content, str) else "\n".join(message["content"] for message in content)
    before, after = take_context(row, whole, named_only=True), take_choices(row, whole, named_only=True)
    if not (before or after):
        return values
    if isinstance(content, str):
        return values | {key: joined(*before, content, *after)}
    chat = [dict(message) for message in content]
    if not (asked := [message for message in chat if message["role"] == "user"]):
        raise BadRow("the chat has no user's turn to take the context or the options. Add one")
    asked[0]["content"] = joined(*before, asked[0]["content"])
    asked[-1]["content"] = joined(asked[-1]["content"], *after)
    return values | {key: chat}


def merge_context(fields: dict[str, Any], content: str) -> tuple[str, dict[str, Any]]:
    """Adds passages and options from a message's other keys to its text. Returns the text and the remaining keys."""
    extras = {key: value for key, value in fields.items() if is_context(fold(key)) or fold(key) in CHOICES}
    if not extras:
        return content, fields
    row = Columns({key: value for key, value in extras.items() if isinstance(native(value), str | list)})
    whole = joined(*take_context(row, content), content, *take_choices(row, content))
    taken = row.values.keys() - row.rest().keys()
    return whole or content, {key: value for key, value in fields.items() if key not in taken}


def lacks(row: Columns, name: str, prompt: str) -> bool:
    """Returns whether a column of context or options holds text that is not in `prompt`."""
    try:
        if name not in CHOICES:
            # The prompt may hold a truncated passage.
            openings = [" ".join(passage.split()[:20]) for passage in _passages_of(row, name)]
            return bool(openings) and not any(holds(prompt, opening) for opening in openings)
        choices = read_choices(row)
        return choices is not None and not all(holds(prompt, item) for item in choices.texts or [choices.lines])
    except BadRow:  # the column holds the user's own structure
        return False


def joined(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def _passages_of(row: Columns, name: str) -> list[str]:
    value = cell_structure(row.peek(name), repr(name), cells=row.cells, strict=False)
    return [passage for passage in _passages(value, name, any_object=name in row.named) if passage.strip()]


def _passages(value: Any, name: str, *, any_object: bool) -> list[str]:
    """Converts a value to text passages. With `any_object`, an object of unknown shape is written as JSON."""
    value = native(value)
    if is_missing(value, cells=True):
        return []
    if isinstance(value, Mapping):
        fields = {fold(str(key)): native(item) for key, item in value.items() if item is not None}
        if (known := None if "schema" in name else _table(fields) or _titled(fields, name)) is not None:
            return known
        if fields and not (any_object or "schema" in name or "table" in name):
            raise BadRow(
                f"{name!r} is an object, and it is not clear which of its fields the question needs. Choose with "
                f"--columns {name}=context (all, as JSON), {name}.FIELD=context (one) or {name}=unused (none)"
            )
        return [json.dumps(plain(value, nulls=False), ensure_ascii=False, default=str)] if fields else []
    if not isinstance(value, list):
        return [text(value, repr(name), numbers=True)]
    items = list(map(native, value))
    if items and all(isinstance(item, list) for item in items):
        if all(len(item) == 2 and isinstance(native(item[1]), list) for item in items):  # [title, sentences]
            return [_passage(title, body, name) for title, body in items]
        if "table" in name:
            return [_grid(items)]
    return [passage for item in items for passage in _passages(item, name, any_object=any_object)]


def _table(fields: dict[str, Any]) -> list[str] | None:
    header, rows = fields.get("header", fields.get("columns")), fields.get("rows", fields.get("data"))
    if not (isinstance(header, list) and isinstance(rows, list) and all(isinstance(native(r), list) for r in rows)):
        return None
    titles = [str(fields[key]) for key in ("page_title", "section_title", "title", "caption") if fields.get(key)]
    return ["\n".join([*titles, _grid([header, *rows])])]


def _grid(rows: list[Any]) -> str:
    return "\n".join(" | ".join("" if cell is None else str(cell) for cell in native(row)) for row in rows)


def _titled(fields: dict[str, Any], name: str) -> list[str] | None:
    """Reads a text and its title, or lists of both. Descriptive fields such as `is_selected` are left out."""
    keys = [key for key in fields if meaning(key) not in NOT_PROMPT]
    if len(keys) != 1 or not (keys[0] in _TEXT_KEYS or is_context(keys[0])):
        return None
    body, title = fields[keys[0]], fields.get("title")
    if isinstance(body, list) and isinstance(title, list) and len(body) == len(title):
        return [_passage(*pair, name) for pair in zip(title, body, strict=True)]
    if title is None and keys[0] != "sentences":
        return _passages(body, name, any_object=False)
    return [_passage(title, body, name)]


def _passage(title: Any, body: Any, name: str) -> str:
    sentences = " ".join(sentence.strip() for sentence in _passages(body, name, any_object=False))
    return "\n".join([*_passages(title, name, any_object=False), sentences])
