"""Reads a gold answer, and decides whether it is a number, words or symbolic maths."""

import functools
import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from trunkline.rewards.answers.finding import final_answers
from trunkline.rewards.answers.notation import FUNCTIONS, braced, plain
from trunkline.rewards.answers.prose import is_prose, stated_value, stated_words
from trunkline.rewards.answers.quantities import Quantity, read_quantity
from trunkline.rewards.answers.senses import senses
from trunkline.rewards.replies import spoken_text

MAX_CHARACTERS = 1000  # of one answer
MAX_WORDS = 12

# A time, date, version, range or telephone number.
_CODE = re.compile(r"\d{1,2}:\d\d(?::\d\d)?(?: ?[ap]\.?m)?|\d+([-/.])\d+(?:\1\d+)+|(?:\(\d+\) ?)?\d+-\d+", re.I)
_SYMBOLIC = re.compile(rf"[\d\\=^<>+*/_]|\b(?:{FUNCTIONS})\b|(?:^|\b[a-z] ?)- ?[a-z]\b")


class Unreadable(Exception):
    """Says why a gold answer cannot be used."""


@dataclass(frozen=True)
class Words:
    text: str


@dataclass(frozen=True)
class Symbolic:
    text: str


Gold = Quantity | Words | Symbolic


def unwrapped(solution: Any) -> Any:
    """The answer in a list of one, as some data sets keep it. A list of one message is a chat."""
    solution = solution.tolist() if getattr(solution, "ndim", 0) else solution
    is_wrapped = isinstance(solution, list | tuple) and len(solution) == 1 and not isinstance(solution[0], Mapping)
    return solution[0] if is_wrapped else solution


def gold_text(solution: Any) -> str:
    """A cell of the `solution` column, which may hold text, a number or messages."""
    solution = unwrapped(solution)
    if isinstance(solution, numbers.Real | Decimal):
        solution = "" if isinstance(solution, float) and not math.isfinite(solution) else str(solution)
    is_chat = isinstance(solution, list) and all(isinstance(m, Mapping) and "content" in m for m in solution)
    if not (solution is None or isinstance(solution, str) or is_chat):
        raise Unreadable(f"is a {type(solution).__name__}, and must be text or a number")
    if not (text := spoken_text(solution or "")):
        raise Unreadable("is empty")
    return text


@functools.lru_cache(maxsize=4096)
def read_gold(text: str) -> Gold:
    answers = final_answers(text)
    if not answers or not re.search(r"\w", plain(answers[0])):
        raise Unreadable("has no final answer")
    if sum(map(len, answers)) > MAX_CHARACTERS:
        raise Unreadable(f"has a final answer of over {MAX_CHARACTERS} characters")
    if any(braced(answer + "}", 0) != answer for answer in answers):
        raise Unreadable("has a brace without its partner")
    golds = list(dict.fromkeys(map(_classify, answers)))
    if len(golds) == 1:
        return replace(golds[0], senses=senses(answers[-1])) if isinstance(golds[0], Quantity) else golds[0]
    if "\\boxed" not in text or "<answer>" in text:
        raise Unreadable("has several final answers that differ")
    return Symbolic(", ".join(map(plain, answers)))  # boxes side by side are the parts of one answer


def right_side(text: str) -> str:
    """What an equation comes to: its last side, or the one before where that is a lone variable, as in "20 = x"."""
    sides = [side.strip() for side in re.split(r"(?<![<>!])=|≈", text)]
    return sides[-2] if len(sides) > 1 and re.fullmatch(r"[a-zA-Z]", sides[-1]) else sides[-1]


def _classify(answer: str) -> Gold:
    text = plain(answer)
    if is_prose(text) and not read_quantity(text):
        is_sentence = len(text.split()) > 5 or (len(text.split()) > 2 and answer.endswith("."))
        value = stated_value(answer)
        if not value or not (is_sentence or _is_mostly(value, text)):
            return _words(stated_words(answer)[-1] if is_sentence else text)
        text = value
    if _CODE.fullmatch(text) or not (_SYMBOLIC.search(text) or read_quantity(text)):
        return _words(text)
    number = right_side(text) if re.fullmatch(r"[^a-zA-Z,]*=.*", text) else text
    is_term = re.search(r"\d[a-z](?:\^\S+)?$", number)  # in a gold answer, 2m is algebra and 2 m is a length
    return (None if is_term else read_quantity(number)) or Symbolic(text)


def _is_mostly(value: str, text: str) -> bool:
    """Tells "1 or 2" and "2\\pi square units" from a name with a number in it, such as "Apollo 11"."""
    opens = text.startswith(value.split(",")[0])
    return opens and not re.match(r"\d+\w* [A-Z]|[A-Za-z]{3}", text)


def _words(text: str) -> Words:
    if len(text.split()) > MAX_WORDS:
        raise Unreadable("ends in a sentence with no one answer. Mark the answer with \\boxed{} or <answer> tags")
    return Words(text)
