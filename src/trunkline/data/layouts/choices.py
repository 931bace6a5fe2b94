"""Reads the options of a multiple-choice question, and the answer that selects one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from trunkline.data.layouts.columns import CHOICES, REPLIES, Columns, fold
from trunkline.data.layouts.values import cell_structure, native, shown, text
from trunkline.data.sources.record import BadRow

POSITIONS = {"answer_index": 0, "answer_number": 1}  # columns that give an option's position, and their first index
_ONE_CHOICE = re.compile(r"(?:opt(?:ion)?|(?:answer_)?choice)_?([a-j]|\d\d?)|(?:op|answer_)?([a-j])")
_LABELLED = re.compile(r"\s*\(?([A-Za-z])\s?[).:]")


@dataclass(frozen=True)
class Choices:
    labels: list[str]
    texts: list[str]
    lines: str  # the options as the prompt shows them
    own_labels: bool = True  # whether the row gave the labels

    def are_in(self, prompt: str) -> bool:
        """Returns whether the prompt already lists each option after its label."""
        if not self.labels:
            return self.lines in prompt
        pairs = zip(self.labels, self.texts, strict=True)
        return all(re.search(rf"\b{re.escape(label)}\W{{1,4}}{re.escape(item)}", prompt) for label, item in pairs)


def choice_columns(row: Columns) -> list[str]:
    """Returns the column that lists the options, or the columns that hold one each, such as A, B, C and D."""
    if name := row.find(*(name for name in CHOICES if name in row.named)):
        return [name]
    if name := row.find(*CHOICES):
        return [] if str(row.peek(name)).isdigit() else [name]  # a number is only the count of the options
    if not (labels := {label: name for name in map(fold, row.values) if (label := _label_of(name))}):
        return []
    ordered = sorted(labels, key=lambda label: (len(label), label))
    names = [labels[label] for label in ordered if row.find(labels[label])]
    if not names or ordered[:2] not in (["A", "B"], ["0", "1"], ["1", "2"]):
        return []
    return names if labels[ordered[0]] not in ("a", "answer_a") or _are_options(row, ordered, names) else []


def _are_options(row: Columns, labels: list[str], names: list[str]) -> bool:
    """Returns whether lettered columns are really options.

    Columns a and b may instead be the numbers in a question, and answer_a and answer_b may be two replies.
    """
    answers = (row.peek(name) for name in row.names if name in REPLIES or name.endswith("_answer"))
    is_chosen = any(isinstance(answer, str) and answer.strip().upper() in labels for answer in answers)
    return is_chosen or (len(labels) > 2 and row.key(names[0]) not in ascii_lowercase)


@lru_cache(maxsize=4096)
def _label_of(name: str) -> str | None:
    match = _ONE_CHOICE.fullmatch(name)
    return match and (match[1] or match[2]).upper()


def read_choices(row: Columns) -> Choices | None:
    if not (names := choice_columns(row)):
        return None
    if names[0] not in CHOICES:
        return _labelled({_label_of(name): row.peek(name) for name in names}, "the options")
    what = repr(names[0])
    value = cell_structure(row.peek(names[0]), what, cells=row.cells)
    if isinstance(value, str):
        return Choices([], [], value.strip())
    if isinstance(value, list) and value and all(isinstance(item, Mapping) and "text" in item for item in value):
        value = {key: [item.get(key) for item in value] for key in ("label", "text")}
    if isinstance(value, Mapping) and isinstance(texts := native(value.get("text")), list):
        labels = native(value.get("label")) or []
        value = dict(zip(labels, texts, strict=True)) if len(set(map(str, labels))) == len(texts) > 1 else texts
    if isinstance(value, Mapping) and all(len(str(label)) <= 2 for label in value):
        return _labelled(value, what)
    if not isinstance(value, list):
        raise BadRow(
            f"{what} must list the options, and is {shown(value)}. Name the list with --columns "
            f"{names[0]}.FIELD=choices, or leave the column out with --columns {names[0]}=unused"
        )
    return _listed([_option(item, what) for item in value])


def _option(value: Any, what: str) -> str:
    return text(value, f"each of {what}", numbers=True).strip()


def _labelled(options: Mapping[Any, Any], what: str, *, own_labels: bool = True) -> Choices:
    texts = {str(label): _option(item, what) for label, item in options.items() if item is not None}
    lines = "\n".join(f"{label}. {item}" for label, item in texts.items())
    return Choices(list(texts), list(texts.values()), lines, own_labels)


def _listed(texts: list[str]) -> Choices:
    """Labels the options A, B, C and so on, unless they already start with those letters."""
    if len(texts) > len(ascii_uppercase):
        return Choices([], [], "\n".join(texts))
    letters = list(ascii_uppercase[: len(texts)])
    marks = [mark for item in texts if (mark := _LABELLED.match(item))]
    if [mark[1].upper() for mark in marks] != letters:
        return _labelled(dict(zip(letters, texts, strict=True)), "the options", own_labels=False)
    bare = [item[mark.end() :].strip() for item, mark in zip(texts, marks, strict=True)]
    return Choices([mark[1] for mark in marks], bare, "\n".join(texts))


def as_label(row: Columns, name: str, answer: Any) -> Any:
    """Converts an answer that gives an option's position to the label that the prompt shows for that option."""
    digits = str(answer).strip() if isinstance(answer, str | int) and not isinstance(answer, bool) else ""
    if not row.shows_choices or name == "response" or not re.fullmatch(r"[0-9]{1,2}", digits):
        return answer
    choices = read_choices(row)
    if choices is None or not choices.labels:
        return answer
    count, given = len(choices.labels), row.origin(name)
    is_mmlu = given == "answer" and count == 4 and not choices.own_labels and row.has("subject") and row.has("choices")
    if name in POSITIONS or (is_mmlu and int(digits) < count):
        if not 0 <= (position := int(digits) - POSITIONS.get(name, 0)) < count:
            raise BadRow(f"{given!r} is {digits}, and there are {count} options, counted from {POSITIONS[name]}")
        return choices.labels[position]
    if digits in choices.labels or int(digits) > count or _is_an_option(row, answer, choices):
        return answer
    raise BadRow(
        f"{given!r} is {digits}, which could count the options from 0 or from 1. Choose with --columns "
        f"{given}=answer_index (from 0), {given}=answer_number (from 1) or {given}=response (the answer itself)"
    )


def _is_an_option(row: Columns, answer: Any, choices: Choices) -> bool:
    """Returns whether the answer equals one of the options.

    The number 2 among the texts ["1", "2", "3"] does not count, because it may still be a position.
    """
    if isinstance(answer, str):
        return answer.strip() in choices.texts
    listed = native(row.peek(choice_columns(row)[0]))
    return isinstance(listed, list) and answer in listed
