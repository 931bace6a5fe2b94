"""Notation that looks like algebra and is not. A parser would drop the base of 52_8, and multiply NO2 out."""

import re

from trunkline.rewards.answers.quantities import SMALL_NUMBERS

_NUMERAL = r"\(?(?P<digits>\d[\dA-F.]*|[A-F][\dA-F]+)\)?_(?:\{ ?(?P<base>\w+) ?\}|(?P<bare_base>\d+))"
_COUNT = r"(?:_\{\d+\}|_?\d+)"
_FORMULA = rf"(?P<formula>(?:[A-Z][a-z]?{_COUNT}?|\((?:[A-Z][a-z]?{_COUNT}?)+\){_COUNT}){{2,}}+)"
_LITERAL = re.compile(rf"(?<![A-Za-z\\])(?:{_NUMERAL}|{_FORMULA})")


def literals(text: str) -> list[str]:
    """The numerals with a base and the chemical formulas in `text`, each in one spelling."""
    return sorted(filter(None, map(_spelling, _LITERAL.finditer(text))))


def is_literal(text: str) -> bool:
    match = _LITERAL.fullmatch(text)
    return bool(match and _spelling(match))


def _spelling(match: re.Match[str]) -> str | None:
    if formula := match["formula"]:  # without a count, it may be a product or a line segment
        return re.sub(r"[_{}]", "", formula) if re.search(r"\d", formula) else None
    base = match["base"] or match["bare_base"]
    return f"{match['digits']}_{SMALL_NUMBERS.get(base, base)}"
