"""Whether a text's final answer is the gold one: exactly where that can decide, and symbolically otherwise."""

import re
import unicodedata

from trunkline.rewards.answers import verifier
from trunkline.rewards.answers.finding import final_answers
from trunkline.rewards.answers.gold import MAX_CHARACTERS, Gold, Symbolic, Words, right_side
from trunkline.rewards.answers.literals import is_literal, literals
from trunkline.rewards.answers.notation import as_latex, listed, plain
from trunkline.rewards.answers.prose import chosen_letter, is_prose, stated_value, stated_words
from trunkline.rewards.answers.quantities import UNITS, Quantity, read_quantity
from trunkline.rewards.answers.senses import contradicts

# Work left undone. Accepting it would reward copying "123 * 456" from the question.
_UNFINISHED = re.compile(r"[\w)}!]\s*[-+*]|\d\s*x\s*\d|\\(?:times|cdot|div|int|sum|prod|lim|binom|[bp]?mod)(?![a-z])")
_UNIT = re.compile(rf" (?:{'|'.join(re.escape(name) for name in UNITS if len(name) > 1)})(?:\^\{{?[23]\}}?)?$")


def is_correct(text: str, gold: Gold, seconds: float) -> bool:
    """Raises `verifier.Undecided` if a symbolic comparison gives no verdict."""
    answers = final_answers(text)
    if not answers or sum(map(len, answers)) > MAX_CHARACTERS:
        return False
    if isinstance(gold, Words):
        return all(_same_words(answer, gold.text) for answer in answers)
    values = [stated_value(answer) or "" for answer in answers]
    if not all(values):
        return False
    if isinstance(gold, Symbolic):
        return _same_maths(", ".join(dict.fromkeys(values)), gold.text, seconds)
    if any(contradicts(answer, gold.senses) for answer in answers):
        return False
    members = [part for value in values for part in ([value] if read_quantity(value) else listed(value))]
    return bool(members) and all(_same_number(member, gold, seconds) for member in members)


def _same_words(answer: str, gold: str) -> bool:
    phrases = stated_words(answer)
    if letter := chosen_letter(gold):
        if any(chosen_letter(phrase) == letter for phrase in phrases):
            return True
    elif re.search(r"\d", gold):
        phrases.append(stated_value(answer) or "")
    return _folded(gold) in map(_folded, phrases)


def _folded(text: str) -> str:
    text = re.sub(r"^(?:the|an?) (?=\w\w)(?!or |and )", "", unicodedata.normalize("NFKC", text).casefold())
    return re.sub(r"(?<!\d)\.|(?<=[a-z])-(?=[a-z])|[\s\"]", "", text)


def _same_number(value: str, gold: Quantity, seconds: float) -> bool:
    value = plain(right_side(value))
    if quantity := read_quantity(value):
        return quantity.equals(gold)
    value = _UNIT.sub("", value)
    is_expression = re.search(r"[\\^(!]", value) and not is_prose(value)
    if not is_expression or _UNFINISHED.search(value):
        return False
    return _verified(value, rf"\frac{{{gold.value.numerator}}}{{{gold.value.denominator}}}", seconds)


def _same_maths(value: str, gold: str, seconds: float) -> bool:
    value, gold = _UNIT.sub("", value), _UNIT.sub("", gold)
    if _compact(value) == _compact(gold):
        return True
    if is_literal(value) and is_literal(gold):
        return literals(value) == literals(gold)
    return not is_prose(value) and _verified(value, gold, seconds)


def _compact(text: str) -> str:
    return re.sub(r"(?<![\d,]) | (?!\d)", "", as_latex(text))


def _verified(value: str, gold: str, seconds: float) -> bool:
    if re.search(r"(?<![\^_])\d \d", value):  # the parser would add "40 2" up, as it does a mixed number
        return False
    return literals(value) == literals(gold) and bool(verifier.ask("equal", as_latex(gold), as_latex(value), seconds))
