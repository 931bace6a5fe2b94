"""Parses intervals, their unions, and inequalities in one variable as *regions*: sets of real numbers."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from trunkline.rewards.answers.notation import enclosed, listed, split
from trunkline.rewards.answers.structure import (
    VARIABLE,
    Collection,
    Equation,
    Inequality,
    Ordered,
    read_structure,
    set_builder,
)

BELOW, ABOVE = r"-\infty", r"\infty"

_EVERYTHING = re.compile(r"\\mathbb\{R\}|(?:all |any |the )*real(?:s| numbers?)?(?: [a-z])?", re.I)
_NOTHING = re.compile(r"\\emptyset|\\\{ ?\\\}|(?:the )?empty set|no (?:real )?(?:solution|root)s?", re.I)
_POSITIVE = re.compile(r"\\mathbb\{R\}[_^]\{?(?:\+|> ?0)\}?|(?:all |the )*positive real(?:s| numbers?)", re.I)
_EXCEPT = r"\\(?:setminus|backslash)|-(?= ?\\\{)|\bexcept\b"
_FLIPPED = {"<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le", r"\ne": r"\ne"}


@dataclass(frozen=True)
class Interval:
    low: str
    high: str
    brackets: str = "()"
    variable: str | None = None


@dataclass(frozen=True)
class Combination:
    operation: str  # "or", "and", "except", or "," where the text does not say
    parts: tuple["Region", ...]


Region = Interval | Combination


def read_region(text: str) -> Region | None:
    """Returns the region that all of `text` describes, or None. A bare number or list is not a region."""
    text = text.strip(" ,.")
    if _EVERYTHING.fullmatch(text):
        return Interval(BELOW, ABOVE)
    if _POSITIVE.fullmatch(text):
        return Interval("0", ABOVE)
    if _NOTHING.fullmatch(text):
        return Combination("or", ())
    for operation, separator in (("or", r"\bor\b|\\cup|(?<=[)\]]) ?U ?(?=[(\[])"), ("except", _EXCEPT)):
        if len(parts := split(text, separator)) > 1:
            return _combined(operation, parts)
    if len(parts := split(text, r"\band\b|\\cap")) > 1:
        are_intervals = r"\cap" not in text and all(map(enclosed, parts))  # "rises on (0, 1) and (2, 3)"
        return _combined("or" if are_intervals else "and", parts)
    if (builder := set_builder(text)) and not builder[0]:
        return read_region(builder[1])
    match read_structure(text):
        case Collection(members):
            return _combined(",", list(members))
        case Ordered("()" | "[]" | "(]" | "[)" as brackets, (low, high)):
            return Interval(low, high, brackets)
        case Equation((name, value)) if re.fullmatch(VARIABLE, name) and (region := read_region(value)):
            return replace(region, variable=name) if isinstance(region, Interval) else region
        case Inequality(sides, signs):
            return _solved(sides, signs)
    return None


def intervals(region: Region) -> Iterator[Interval]:
    if isinstance(region, Interval):
        yield region
    else:
        for part in region.parts:
            yield from intervals(part)


def is_union(region: Region) -> bool:
    """Returns whether `region` is simply the union of its intervals."""
    return isinstance(region, Interval) or (region.operation == "or" and all(map(is_union, region.parts)))


def cells(region: Region, rank: Callable[[str], int]) -> frozenset[int] | None:
    """Returns the cells of the real line that `region` covers, given the `rank` of each bound in sorted order.

    Cell 2r is the bound of rank r, and cell 2r + 1 is the gap above it. The result is None for text that only looks
    like a region, such as the point (3, 1) or the two guesses "x > 0 or x > 1".
    """
    if isinstance(region, Interval):
        first = 2 * rank(region.low) + (region.brackets[0] == "(")
        return frozenset(range(first, 2 * rank(region.high) + (region.brackets[1] == "]"))) or None
    parts = [found for part in region.parts if (found := cells(part, rank)) is not None]
    if len(parts) < len(region.parts):
        return None
    if region.operation == "except":
        return parts[0].difference(*parts[1:])
    are_inequalities = all(span.variable for span in intervals(region))
    if region.operation == "and" or (region.operation == "," and are_inequalities):
        common = parts[0].intersection(*parts[1:])
        if common or region.operation == "and":
            return common if common and common not in parts else None
    gaps = [cell for part in parts for cell in part if cell % 2]
    overlaps = len(set(gaps)) < len(gaps) or any(one <= other for one, other in itertools.permutations(parts, 2))
    return None if overlaps else frozenset().union(*parts)


def _combined(operation: str, texts: list[str]) -> Region | None:
    regions = [read_region(text) for text in texts]
    if not any(regions):
        return None
    parts = [region or _points(text) for region, text in zip(regions, texts, strict=True)]
    return Combination(operation, tuple(filter(None, parts))) if all(parts) else None


def _points(text: str) -> Region | None:
    """Parses single numbers that are combined with intervals, as in "x < 0 or x = 1" and "(0, 1) ∪ {2, 3}"."""
    match read_structure(text):
        case Equation((name, value)) if re.fullmatch(VARIABLE, name):
            return Interval(value, value, "[]", name)
        case Collection(members):
            points = [_points(member) for member in members]
            return Combination("or", tuple(filter(None, points))) if all(points) else None
    inside = found[1] if (found := enclosed(text)) and found[0] == "{}" else text
    return Interval(inside, inside, "[]") if len(listed(inside)) == 1 else None


def _solved(sides: tuple[str, ...], signs: tuple[str, ...]) -> Region | None:
    """Returns the region of an inequality that is solved for its variable, such as "1 < x < 2", or None."""
    places = {2: [0, 1], 3: [1]}.get(len(sides), [])  # where the variable may stand
    place = next((place for place in places if re.fullmatch(VARIABLE, sides[place])), None)
    if place is None:
        return None
    limits = [(_FLIPPED[signs[0]], sides[0])] if place else []
    limits += [(signs[place], sides[place + 1])] if place < len(signs) else []
    parts: list[Region] = []
    for sign, bound in limits:
        below = Interval(BELOW, bound, "(]" if sign == r"\le" else "()", sides[place])
        above = Interval(bound, ABOVE, "[)" if sign == r"\ge" else "()", sides[place])
        if sign == r"\ne":
            parts.append(Combination("or", (below, above)))
        else:
            parts.append(below if sign in ("<", r"\le") else above)
    match parts:
        case [Interval() as one, Interval() as other] if (one.high == ABOVE) != (other.high == ABOVE):
            above, below = (one, other) if one.high == ABOVE else (other, one)
            return Interval(above.low, below.high, above.brackets[0] + below.brackets[1], sides[place])
    return parts[0] if len(parts) == 1 else None
