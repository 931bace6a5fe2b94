"""Decides whether two mathematical answers are equivalent, by comparing their structures down to single values."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import TypeVar

from trunkline.rewards.answers import regions
from trunkline.rewards.answers.families import (
    Constraint,
    changes_of_parameter,
    letters,
    pi_multiplier,
    read_condition,
    substituted,
)
from trunkline.rewards.answers.notation import MAX_NESTING, as_latex, masked, nesting
from trunkline.rewards.answers.prose import is_prose
from trunkline.rewards.answers.quantities import Quantity, is_term, labelled, read_quantity
from trunkline.rewards.answers.structure import (
    COMPARISON,
    Collection,
    Conditional,
    Equation,
    Inequality,
    NamedValues,
    Ordered,
    Structure,
    Value,
    is_literal,
    literals,
    read_structure,
)
from trunkline.rewards.answers.units import UNITS
from trunkline.rewards.answers.verifier import Budget

MAX_PARAMETERS = 3

_T = TypeVar("_T")
# Matches arithmetic that is left undone. Accepting it would reward copying "123 * 456" from the question.
_UNFINISHED = re.compile(r"[\w)}!]\s*[-+*]|\d\s*x\s*\d|\\(?:times|cdot|div|int|sum|prod|lim|binom|[bp]?mod)(?![a-z])")
_FUNCTION = re.compile(r"([A-Za-z]) ?\(((?:[a-z], ?)*[a-z])\)")
_VECTORS = {"row", "column", "<>"}


def folded(text: str) -> str:
    """Normalises words by removing case, spacing and a leading article. A unit's symbol keeps its case."""
    if text in UNITS and len(text) in (2, 3) and not text.istitle():
        return text
    text = unicodedata.normalize("NFKC", text).casefold()
    text = re.sub(r"^(?:[a-z] (?:is|must be) )?(?:(?:the|an?|any|all) (?=\w\w)(?!or |and ))?", "", text)
    text = re.sub(r",? and ", ",", re.sub(r"s(?= of )", "", text))
    return re.sub(r"(?<!\d)\.|(?<=[a-z])-(?=[a-z])|[\s\"]", "", text)


class Comparison:
    """Compares one answer with its gold, both in plain notation. All its symbolic work shares one time limit."""

    def __init__(self, seconds: float) -> None:
        self._ask = Budget(seconds).ask
        self._verdicts: dict[tuple[str, str], bool] = {}

    def same(self, gold: str, answer: str) -> bool:
        pair = gold.strip(" ,.;"), answer.strip(" ,.;")
        if pair not in self._verdicts:
            self._verdicts[pair] = _compact(pair[0]) == _compact(pair[1])
            if not self._verdicts[pair] and max(map(nesting, pair)) <= MAX_NESTING:
                self._verdicts[pair] = self._same_regions(*pair) or self._same_structures(*pair)
        return self._verdicts[pair]

    def same_number(self, gold: Quantity, answer: str) -> bool:
        if quantity := read_quantity(answer):
            may_be_thousands = re.search(r"\d K\b", answer) and not gold.label.unit
            return quantity.equals(gold) and not may_be_thousands
        value, label = labelled(answer)
        is_expression = re.search(r"[\\^(!]", value) and not is_prose(value)
        if not is_expression or _UNFINISHED.search(value) or not label.agrees(gold.label):
            return False
        number = rf"\frac{{{gold.value.numerator}}}{{{gold.value.denominator}}}"
        return self._equal(number + ("°" if gold.label.unit == "°" else ""), value)

    def is_false_chain(self, text: str) -> bool:
        """Returns whether a step of a calculation differs from its result.

        A step with a letter that the result lacks is taken for a name, and is not checked.
        """
        chain = read_structure(text)
        if not isinstance(chain, Equation) or re.search(r"[≈%°$]|dots", text) or literals(text):
            return False
        *steps, result = chain.sides[len(chain.names) :]
        if not letters(result):
            places = re.fullmatch(r"-?\d*\.(\d+)", result)  # a decimal may be rounded
            slack = f"10^{{-{len(places[1])}}}" if places else "0"
            gaps = (as_latex(f"|({step})-({result})|") for step in steps if not letters(step))
            return any(self._ask("order", gap, slack) == 1 for gap in gaps)
        is_chain = len(chain.sides) > 2 and not is_prose(result) and not read_quantity(result)
        return is_chain and any(letters(step) <= letters(result) and not self._equal(step, result) for step in steps)

    def _same_structures(self, gold: str, answer: str) -> bool:
        expected, given = read_structure(gold), read_structure(answer)
        if self.is_false_chain(answer):
            return False
        if isinstance(expected, Conditional) or isinstance(given, Conditional):
            return self._same_families(*_with_condition(expected, gold), *_with_condition(given, answer))
        if (letter := pi_multiplier(gold)) and (other := pi_multiplier(answer)) and letter != other:
            return self.same(gold, substituted(answer, {other: letter}))
        match expected, given:
            case Value(), Value():
                return self._same_values(expected.text, given.text)
            case Equation(), Equation():
                return self._same_equations(expected, given)
            case Equation(sides), _:
                return self._gives_value(expected) and self.same(sides[-1], answer)
            case _, Equation(sides):
                is_about_others = letters(sides[0]) and not letters(sides[0]) & letters(sides[-1])  # "a + b = 2n"
                return bool(is_about_others or self._gives_value(given)) and self.same(gold, sides[-1])
            case Inequality(), Inequality():
                return _paired_off(_steps(expected), _steps(given), self._same_steps)
            case Collection(), Collection() if expected.is_choice != given.is_choice:
                is_logic = re.search(COMPARISON, masked(gold))  # "a > 0 or b > 0" is not "a > 0, b > 0"
                return not is_logic and _paired_off(expected.members, given.members, self.same)
            case Collection() | NamedValues(), Collection() | NamedValues() if _have_no_order(expected, given):
                return _paired_off(expected.members, given.members, self.same)
            case NamedValues(), NamedValues():
                return _paired_off(_assignments(expected), _assignments(given), self._same_assignment)
            case NamedValues() | Ordered() | Collection(), NamedValues() | Ordered() | Collection():
                is_aligned = _have_one_order(expected, given) and len(expected.members) == len(given.members)
                return is_aligned and all(map(self.same, expected.members, given.members))
        return "matrix}" in gold and "matrix}" in answer and self._equal(gold, answer)  # one has a factor before it

    def _same_values(self, gold: str, answer: str) -> bool:
        if is_literal(gold) and is_literal(answer):
            return literals(gold) == literals(answer)
        expected, given = read_quantity(gold), read_quantity(answer)
        if expected and given and expected.label.unit and given.label.unit:
            return given.equals(expected)
        if expected and not is_term(gold) and not is_term(answer):
            return self.same_number(expected, answer)
        (gold_value, gold_label), (value, label) = labelled(gold), labelled(answer)
        if is_prose(gold_value) or is_prose(value):
            return folded(gold) == folded(answer)
        return label.agrees(gold_label) and self._equal(gold_value, value)

    def _equal(self, gold: str, answer: str) -> bool:
        if any(r"\pi" in as_latex(text) and "°" not in text for text in (gold, answer)):
            gold, answer = (text.replace("°", r"\cdot\frac{\pi}{180}") for text in (gold, answer))
        if _compact(gold) == _compact(answer):
            return True
        return literals(gold) == literals(answer) and bool(self._ask("equal", as_latex(gold), as_latex(answer)))

    def _gives_value(self, equation: Equation) -> bool:
        """Returns whether the last side is a result. It is not in "x = 2x - 1", "a = b = c" or "0 = x + 1"."""
        first, last = equation.sides[0], equation.sides[-1]
        if not equation.names:
            return self._equal(first, last)
        is_unsolved = first in letters(re.sub("[A-Za-z]_", "", last))  # v_0 in "v = 2v_0" is not v
        return not is_unsolved and not (len(equation.names) > 1 and last.isalpha())

    def _same_assignment(self, gold: tuple[str, str], answer: tuple[str, str]) -> bool:
        """Compares two (name, value) pairs. A name that is a word matches a symbol only if that is its initial."""
        is_other_name = is_prose(gold[0]) != is_prose(answer[0]) and gold[0][0].lower() != answer[0][0].lower()
        return not is_other_name and self.same(*(f"{name} = {{{value}}}" for name, value in (gold, answer)))

    def _same_equations(self, gold: Equation, answer: Equation) -> bool:
        if gold.names and answer.names and _same_names(gold.names, answer.names):
            expected, given = _FUNCTION.fullmatch(gold.names[0]), _FUNCTION.fullmatch(answer.names[0])
            renaming = _arguments_and_constant(expected[2], gold, given[2], answer) if expected and given else {}
            return renaming is not None and self.same(gold.sides[-1], substituted(answer.sides[-1], renaming))
        if len(gold.sides) == len(answer.sides) == 2:
            return bool(self._proportion(gold.sides, answer.sides))
        return False

    def _same_steps(self, gold: tuple[str, str, str], answer: tuple[str, str, str]) -> bool:
        if gold[0] != answer[0]:
            return False
        if all(map(self._same_bound, gold[1:], answer[1:])):
            return True
        sign = self._proportion(gold[1:], answer[1:])
        return sign > 0 or (sign < 0 and gold[0] == r"\ne")

    def _proportion(self, gold: Sequence[str], answer: Sequence[str]) -> int:
        """Returns the sign of the constant ratio between two relations' (left - right), or 0 if it is not constant."""
        if any(map(is_prose, (*gold, *answer))):
            return 0
        return int(self._ask("proportion", *(as_latex(f"{left}-({right})") for left, right in (gold, answer))))

    def _same_families(self, gold: str, expected: Constraint, answer: str, given: Constraint) -> bool:
        """Returns whether renaming or shifting the answer's parameters gives the gold's value and conditions."""
        arguments = {letter for text in (gold, answer) for _, found in _FUNCTION.findall(text) for letter in found}
        gold_letters, answer_letters = _free_letters(gold) - arguments, _free_letters(answer) - arguments
        if any(len({expected.domains.get(name), given.domains.get(name)} - {None, ""}) > 1 for name in arguments):
            return False
        mine, theirs = gold_letters & set(expected.domains), answer_letters & set(given.domains)
        default_domain = "R" if "(x)" in gold else ""  # the constant in a function of x is real
        if mine and not theirs:  # a side that declares nothing may still use a letter of its own
            theirs = answer_letters - (gold_letters - mine)
        elif theirs and not mine:
            mine = gold_letters - (answer_letters - theirs)
        if len(mine) != len(theirs) or len(mine) > MAX_PARAMETERS or len(expected.limits) != len(given.limits):
            return False
        for targets in itertools.permutations(sorted(mine)):
            options = [
                list(
                    changes_of_parameter(
                        target, expected.domains.get(target) or default_domain, given.domains.get(letter, "")
                    )
                )
                for letter, target in zip(sorted(theirs), targets, strict=True)
            ]
            for changes in itertools.product(*(found if len(mine) == 1 else found[:1] for found in options)):
                values = dict(zip(sorted(theirs), changes, strict=True))
                limits = [substituted(limit, values) for limit in given.limits]
                if self.same(gold, substituted(answer, values)) and _paired_off(
                    expected.limits, limits, self._same_limit
                ):
                    return True
        return False

    def _same_limit(self, gold: str, answer: str) -> bool:
        expected, given = (sorted(set(limit.split()) - {"is", "all"}) for limit in (gold, answer))
        is_parity = len(expected) == 2 and is_prose(gold)  # "n is even" and "even n"
        return (is_parity and expected == given) or self.same(gold, answer)

    def _same_regions(self, gold: str, answer: str) -> bool:
        expected, given = regions.read_region(gold), regions.read_region(answer)
        are_points = all(re.fullmatch(r"(?:\(\0*\)|[, ]|and|or)+", masked(text)) for text in (gold, answer))
        if not expected or not given or (are_points and regions.ABOVE not in gold):
            return False
        spans = [*regions.intervals(expected), *regions.intervals(given)]
        if len({span.variable for span in spans} - {None}) > 1:
            return False
        rank = self._ranking(sorted({bound for span in spans for bound in (span.low, span.high)}))
        if rank is None:  # some bound has a parameter
            are_unions = all(map(regions.is_union, (expected, given)))
            mine, theirs = list(regions.intervals(expected)), list(regions.intervals(given))
            return are_unions and _paired_off(mine, theirs, self._same_span)
        held = regions.cells(expected, rank.__getitem__)
        return held is not None and held == regions.cells(given, rank.__getitem__)

    def _same_span(self, gold: regions.Interval, answer: regions.Interval) -> bool:
        ends = (gold.low, gold.high), (answer.low, answer.high)
        return gold.brackets == answer.brackets and all(map(self._same_bound, *ends))

    def _same_bound(self, gold: str, answer: str) -> bool:
        """Compares two bounds. A word after a bound, as in "n > 4 even", is a condition and may not be left out."""
        return labelled(gold)[1].nouns == labelled(answer)[1].nouns and self.same(gold, answer)

    def _ranking(self, bounds: list[str]) -> dict[str, int] | None:
        """Returns each bound's rank on the real line, or None unless all are real. Equal bounds share a rank."""

        def order(one: str, other: str) -> int:
            return int(self._ask("order", as_latex(one), as_latex(other)) or 0)

        if any(is_prose(bound) or self._ask("order", as_latex(bound), "0") is None for bound in bounds):
            return None
        ordered = sorted(bounds, key=functools.cmp_to_key(order))
        places = itertools.accumulate((order(high, low) for low, high in itertools.pairwise(ordered)), initial=0)
        return dict(zip(ordered, places, strict=False))


def _compact(text: str) -> str:
    return re.sub(r"(?<![\d,]) | (?!\d)", "", as_latex(text.replace("°", r"^\circ")))


def _paired_off(expected: Sequence[_T], given: Sequence[_T], same: Callable[[_T, _T], bool]) -> bool:
    """Returns whether the members of `expected` and `given` can be matched one to one, in any order."""
    if len(expected) != len(given):
        return False
    left = list(given)
    for member in expected:
        partner = member if member in left else next((other for other in left if same(member, other)), None)
        if partner is None:
            return False
        left.remove(partner)
    return True


def _have_no_order(gold: Collection | NamedValues, answer: Collection | NamedValues) -> bool:
    """Returns whether the members may match in any order, as numbered roots and those of a bare list may."""
    names = [name for structure in (gold, answer) if isinstance(structure, NamedValues) for name in structure.names]
    root = r"[a-z]_\{?\d\}?" if isinstance(gold, Collection) else r"x_\{?\d\}?"
    if all(re.fullmatch(root, name) for name in names):
        return True
    return isinstance(gold, Collection) and not gold.is_choice and "=" not in "".join(gold.members)


def _have_one_order(gold: NamedValues | Ordered | Collection, answer: NamedValues | Ordered | Collection) -> bool:
    """Returns whether the members of two structures, which may be of different kinds, match by position."""
    match gold, answer:
        case Ordered(), Ordered():
            kinds = {gold.kind, answer.kind}
            return len(kinds) == 1 or (len(kinds & _VECTORS) == 1 and kinds - _VECTORS <= {"()", "[]"})
        case (NamedValues() as record, Ordered(kind)) | (Ordered(kind), NamedValues() as record):
            return record.has_order and kind == "()"
        case NamedValues(), Collection():
            return not answer.is_choice and "=" not in answer.members[-1]
        case (Ordered(kind, members), Collection() as bare) | (Collection() as bare, Ordered(kind, members)):
            return kind == "()" and len(members) > 2 and not bare.is_choice  # a pair may be an interval
    return False


def _same_names(gold: Sequence[str], answer: Sequence[str]) -> bool:
    """Returns whether two equations define the same thing. A function may be called y, and a symbol spelled out."""

    def key(name: str) -> str:
        return call[1] if (call := _FUNCTION.fullmatch(name)) else re.sub(r"[{} ]", "", name)

    first, second = gold[0], answer[0]
    if is_prose(first) or is_prose(second):
        return is_prose(first) != is_prose(second) or folded(first) == folded(second)
    is_graph = "y" in (first, second) and bool(_FUNCTION.fullmatch(first) or _FUNCTION.fullmatch(second))
    return is_graph or set(map(key, gold)) == set(map(key, answer))


def _arguments_and_constant(expected: str, gold: Equation, given: str, answer: Equation) -> dict[str, str] | None:
    """Returns the renaming that turns "f(t) = t + k" into "f(x) = x + c", or None if two letters would merge."""
    old, new = re.findall("[a-z]", given), re.findall("[a-z]", expected)
    theirs, mine = letters(answer.sides[-1]) - set(old), letters(gold.sides[-1]) - set(new)
    if len(mine) == len(theirs) == 1 and (mine | theirs) & {"c", "C"} and not (mine | theirs) & {"e", "i"}:
        old, new = [*old, theirs.pop()], [*new, mine.pop()]
    return None if len(old) != len(new) or theirs & set(new) else dict(zip(old, new, strict=True))


def _free_letters(text: str) -> set[str]:
    """Returns the letters in the values of `text`, without the names that those values are assigned to."""
    match read_structure(text):
        case Equation(sides) as equation if equation.names:
            return letters(sides[-1])
        case Collection(members) | NamedValues(_, members):
            return {letter for member in members for letter in _free_letters(member)}
    return letters(text)


def _with_condition(structure: Structure, text: str) -> tuple[str, Constraint]:
    if isinstance(structure, Conditional):
        return structure.value, read_condition(structure.condition)
    return text, Constraint()


def _assignments(record: NamedValues) -> list[tuple[str, str]]:
    return list(zip(record.names, record.members, strict=True))


def _steps(inequality: Inequality) -> list[tuple[str, str, str]]:
    """Returns each link of a chained inequality as (sign, smaller side, larger side)."""
    flipped = {">": "<", r"\ge": r"\le"}
    links = zip(inequality.signs, itertools.pairwise(inequality.sides), strict=True)
    return [(flipped[sign], b, a) if sign in flipped else (sign, a, b) for sign, (a, b) in links]
