"""Decides whether a text's final answer is the gold answer: exactly where possible, and otherwise symbolically."""

import functools
import re

from trunkline.rewards.answers.direction_words import contradicts, directions
from trunkline.rewards.answers.equivalence import Comparison, folded
from trunkline.rewards.answers.finding import boxed_parts, final_answers, with_words_after_box
from trunkline.rewards.answers.gold import MAX_CHARACTERS, Gold, Symbolic, Words, right_side
from trunkline.rewards.answers.notation import listed, plain
from trunkline.rewards.answers.prose import chosen_letter, is_prose, stated_value, stated_words, without_lead_in
from trunkline.rewards.answers.quantities import read_quantity
from trunkline.rewards.answers.structure import Collection, Conditional, NamedValues, read_structure


def is_correct(text: str, gold: Gold, seconds: float) -> bool:
    """Returns whether the final answer of `text` matches `gold`.

    Raises `verifier.Undecided` if the symbolic comparisons do not finish within `seconds`.
    """
    has_parts = isinstance(gold, Symbolic) and isinstance(read_structure(gold.text), Collection | NamedValues)
    answers = (has_parts and boxed_parts(text)) or final_answers(text)
    if not answers or sum(map(len, answers)) > MAX_CHARACTERS:
        return False
    if isinstance(gold, Words):
        return all(_same_words(answer, gold.text) for answer in answers)
    answers = [with_words_after_box(answer, text) for answer in answers]
    comparison = Comparison(seconds)
    if isinstance(gold, Symbolic):
        if any(contradicts(answer, directions(gold.text)) for answer in answers):
            return False
        same = functools.partial(comparison.same, gold.text)
        return any(same(", ".join(reading)) or all(map(same, reading)) for reading in _readings(answers))
    values = [stated_value(answer) or "" for answer in answers]
    if not all(values) or any(contradicts(answer, gold.directions) for answer in answers):
        return False
    members = [part for value in values for part in ([value] if read_quantity(value) else listed(value))]
    verdicts = (any(comparison.same_number(gold, result) for result in _results(member)) for member in members)
    formulas = [text for text in map(plain, answers) if not is_prose(text)]
    return bool(members) and all(verdicts) and not any(map(comparison.is_false_chain, formulas))


def _readings(answers: list[str]) -> list[list[str]]:
    """Returns the ways to read the answers: as written, without their lead-in, and as what they assert."""
    texts = [plain(answer) for answer in answers]
    statements = [without_lead_in(text) for text in texts]
    readings = [texts, statements]
    is_limited = any(
        isinstance(structure := read_structure(text), Conditional) and structure.is_about_variable
        for text in statements
    )
    is_phrase = any(re.match(r"[a-z]{3}", text) and is_prose(text.split()[0]) for text in statements)
    if not (is_limited or is_phrase):  # every word of a bare phrase counts, as in "perfect n > 4"
        readings.append([stated_value(answer) or "" for answer in answers])
    phrases = [stated_words(answer)[-1] for answer in answers]
    readings.append([phrase if is_prose(phrase) else "" for phrase in phrases])
    return [reading for reading in readings if all(reading)]


def _results(value: str) -> list[str]:
    """Returns the last side of a calculation, and also the exact value if that side rounds it, as in "1/3 ≈ 0.33"."""
    exact, last = plain(right_side(value.rpartition("≈")[0])), plain(right_side(value))
    fraction, decimal = read_quantity(exact), read_quantity(last)
    places = re.search(r"\.(\d+)", last)
    is_rounded = fraction and decimal and places and round(fraction.value, len(places[1])) == decimal.value
    return [last, exact] if is_rounded else [last]


def _same_words(answer: str, gold: str) -> bool:
    phrases = stated_words(answer)
    if letter := chosen_letter(gold):
        if any(chosen_letter(phrase) == letter for phrase in phrases):
            return True
    elif re.search(r"\d", gold):
        phrases.append(stated_value(answer) or "")
    return folded(gold) in map(folded, phrases)
