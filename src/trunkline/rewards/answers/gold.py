"""Reads a gold answer, and decides whether it is a number, words or symbolic maths."""

import functools
import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from trunkline.rewards.answers.direction_words import directions
from trunkline.rewards.answers.finding import boxed_parts, final_answers, with_words_after_box
from trunkline.rewards.answers.notation import FUNCTIONS, MAX_NESTING, braced, nesting, plain
from trunkline.rewards.answers.prose import is_prose, stated_value, stated_words, without_lead_in
from trunkline.rewards.answers.quantities import Quantity, is_term, labelled, read_quantity
from trunkline.rewards.answers.regions import read_region
from trunkline.rewards.answers.structure import Conditional, Equation, Inequality, NamedValues, Value, read_structure
from trunkline.rewards.replies import text_after_thinking

MAX_CHARACTERS = 1000  # the longest final answer that is read
MAX_WORDS = 12

# A time, date, version, range or telephone number.
_CODE = re.compile(r"\d{1,2}:\d\d(?::\d\d)?(?: ?[ap]\.?m)?|\d+([-/.])\d+(?:\1\d+)+|(?:\(\d+\) ?)?\d+-\d+", re.I)
_SYMBOLIC = re.compile(
    rf"[\d\\=^<>+*/_]|\b(?:{FUNCTIONS})\b|(?:^|\b[A-Za-z] ?)- ?[A-Za-z]\b|\b[a-z] ?[!|]|^\([a-z](?:, ?[a-z])+\)"
)
# The opening of a sentence that describes many values, and not one.
_GENERAL = re.compile(r"(?:All|Any|Every|No|Only|[B-HJ-Z])\b[^=]*$")
# Arithmetic on numbers, which may have units or nouns, and its result.
_CALCULATION = re.compile(r"^(?:[^A-Za-z]|[A-Za-z]{3,}+|(?<=\d) ?(?:x(?= ?\$?[\d.])|[gm]\b|[cfkm][gmlt]\b))*=[^=]*$")
_LETTER_IN_MATHS = re.compile(r"\$[^$]*\d [A-Za-z][^$a-z]*\$")
_ASSIGNMENT = re.compile(r"\$?(?:\(\w\) [^=]+|[A-Za-z](?:_\w|\(\w\))? ?&?=[^=]+)")


class Unreadable(Exception):
    """A gold answer cannot be used. The message gives the reason, and reads on from the word "solution"."""


@dataclass(frozen=True)
class Words:
    text: str


@dataclass(frozen=True)
class Symbolic:
    text: str


Gold = Quantity | Words | Symbolic


def parts_of(solution: Any) -> list[Any]:
    """Returns the parts of a solution, which some datasets store as a list. A list of messages is a single part."""
    solution = solution.tolist() if getattr(solution, "ndim", 0) else solution
    is_list = isinstance(solution, list | tuple) and not any(isinstance(member, Mapping) for member in solution)
    return list(solution) if is_list and solution else [solution]


def gold_texts(solution: Any) -> tuple[str, ...]:
    """Returns the text of each part of a `solution` value, which may be text, a number or messages."""
    return tuple(map(_part_text, parts_of(solution)))


def _part_text(solution: Any) -> str:
    if isinstance(solution, numbers.Real | Decimal):
        solution = "" if isinstance(solution, float) and not math.isfinite(solution) else str(solution)
    is_chat = isinstance(solution, list) and all(isinstance(m, Mapping) and "content" in m for m in solution)
    if not (solution is None or isinstance(solution, str) or is_chat):
        raise Unreadable(f"is a {type(solution).__name__}, and must be text or a number")
    if not (text := text_after_thinking(solution or "")):
        raise Unreadable("is empty")
    return text


@functools.lru_cache(maxsize=4096)
def read_gold(parts: tuple[str, ...]) -> Gold:
    """Parses the texts of a solution as one gold answer. Raises `Unreadable` if that is not possible."""
    golds = [_read_part(part) for part in parts]
    if len(set(golds)) == 1 and len(set(parts)) == len(parts):  # one answer, perhaps in several spellings
        return golds[0]
    if all(isinstance(gold, Words) for gold in golds):
        raise Unreadable(
            "is a list of words, which may be the parts of one answer or alternatives. Write it as one string"
        )
    text = ", ".join(_statement(answer) for part in parts for answer in _answers(part))
    if len(text) > MAX_CHARACTERS:
        raise Unreadable(f"has a final answer of over {MAX_CHARACTERS} characters")
    return Symbolic(text)


def _answers(text: str) -> list[str]:
    """Returns a solution's final answers. Lines that each give a different unknown or part form one answer."""
    lines = [line.strip(" ,;\\") for line in re.sub(r"\\(?:begin|end)\{align\w*\*?\}", "", text).strip().splitlines()]
    names = {re.split(r"&?=| ", line)[0] for line in lines}
    if len(names) == len(lines) > 1 and all(_ASSIGNMENT.fullmatch(line) and not is_prose(line) for line in lines):
        return [", ".join(line.replace("&", "") for line in lines)]
    return [_with_magnitude(answer, text) for answer in final_answers(text)]


def _with_magnitude(answer: str, text: str) -> str:
    """Adds the words after a solution's box to `answer` if they change its value, as "million" does."""
    longer = with_words_after_box(answer, text)
    bare, whole = read_quantity(plain(answer)), read_quantity(longer)
    return longer if bare and whole and bare.value != whole.value else answer


def _read_part(text: str) -> Gold:
    if parts := boxed_parts(text):
        text = f"\\boxed{{{' '.join(f'({place}) {part}' for place, part in enumerate(parts, 1))}}}"
    answers = _answers(text)
    if not answers or not re.search(r"\w", plain(answers[0])):
        raise Unreadable("has no final answer")
    if sum(map(len, answers)) > MAX_CHARACTERS:
        raise Unreadable(f"has a final answer of over {MAX_CHARACTERS} characters")
    if any(braced(answer + "}", 0) != answer for answer in answers):
        raise Unreadable("has a brace without its partner")
    if max(map(nesting, answers)) > MAX_NESTING:
        raise Unreadable(f"has brackets more than {MAX_NESTING} deep")
    golds = list(dict.fromkeys(map(_classify, answers)))
    if len(golds) == 1:
        return replace(golds[0], directions=directions(answers[-1])) if isinstance(golds[0], Quantity) else golds[0]
    if "\\boxed" not in text or "<answer>" in text:
        raise Unreadable("has several final answers that differ")
    return Symbolic(", ".join(map(plain, answers)))  # boxes side by side are the parts of one answer


def right_side(text: str) -> str:
    """Returns an equation's result: its last side, or the side before if the last is a variable, as in "20 = x"."""
    sides = [side.strip() for side in re.split(r"(?<![<>!])=|≈", text)]
    return sides[-2] if len(sides) > 1 and re.fullmatch(r"[a-zA-Z]", sides[-1]) else sides[-1]


def _statement(answer: str) -> str:
    """Returns what a gold answer asserts, in plain notation.

    Words are dropped only if they announce the answer, or if the answer is a whole sentence.
    """
    text = plain(answer)
    if not is_prose(text) or read_quantity(text):
        return text
    rest = without_lead_in(text)
    if _is_mathematical(rest) or re.search(r" (?:if|when|for) (?:odd |even )?[b-z]\b", rest):
        return rest
    value = stated_value(answer)
    if value and _CALCULATION.search(value) and read_quantity(right_side(value)):
        return right_side(value)
    is_long = len(text.split()) > 5 or (len(text.split()) > 2 and answer.endswith("."))
    if not (text[0].isupper() and is_long) or (_GENERAL.match(text) and rest == text):
        return rest
    phrase = stated_words(answer)[-1]
    is_predicate = phrase != text and not _SYMBOLIC.search(phrase)  # "f(x) + 1 is odd" says "odd"
    if value and (read_quantity(value) or not is_predicate):
        return value
    return phrase if is_predicate or not _SYMBOLIC.search(text.removesuffix(phrase)) else text


def _is_mathematical(text: str) -> bool:
    """Returns whether every word of `text` is part of its structure: a unit, a name, a connective or a condition."""
    match structure := read_structure(text):
        case Value():
            return bool(read_quantity(text)) or not is_prose(labelled(text)[0])
        case Equation(sides):
            return len(structure.names) == len(sides) - 1 and _is_mathematical(sides[-1])
        case Inequality():
            return not is_prose(text)
        case Conditional(value):
            return _is_mathematical(value) and structure.is_about_variable
        case _:
            return all(map(_is_mathematical, structure.members))


def _classify(answer: str) -> Gold:
    text = _statement(answer)
    if _CODE.fullmatch(text):
        return _words(text)
    is_calculation = _CALCULATION.search(text) and not re.search(r"\\(?!times|cdot|div|frac)|, ", text)
    number = right_side(text) if is_calculation else text
    # 2m is algebra, and so is $2 m$, but 2 m is a length.
    is_algebra = is_term(number) and (re.search(r"\d[a-z]| [a-z] [a-z]$", number) or _LETTER_IN_MATHS.search(answer))
    if not is_algebra and (quantity := read_quantity(number)):
        return quantity
    if read_region(text):
        return Symbolic(text)
    structure = read_structure(text)
    is_phrase = isinstance(structure, Value) and is_prose(labelled(text)[0])
    if is_phrase or not (_SYMBOLIC.search(text) or isinstance(structure, NamedValues)):
        return _words(text)
    return Symbolic(text)


def _words(text: str) -> Words:
    if len(text.split()) > MAX_WORDS:
        raise Unreadable("ends in a sentence with no one answer. Mark the answer with \\boxed{} or <answer> tags")
    return Words(text)
