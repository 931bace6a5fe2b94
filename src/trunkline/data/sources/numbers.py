"""Keeps the spelling of numbers, as a file writes them or as a spreadsheet's format code displays them."""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any, Self

import numpy as np

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|e[+-]|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+\.?\d*)\]")
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "eq", "<>": "ne"}
_DIGITS = ("0", "#", "?")
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)

Tokens = tuple[str, ...]


class SpelledFloat(float):
    """A float whose `str` is its spelling in the source. In arithmetic and JSON it behaves as a plain float."""

    __slots__ = ("spelling",)
    spelling: str

    def __new__(cls, value: float, spelling: str) -> Self:
        number = super().__new__(cls, value)
        number.spelling = spelling
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (float(self), self.spelling)

    def __str__(self) -> str:
        return self.spelling


class FormattedNumber(str):
    """A cell's text as the spreadsheet shows it, such as `$1,234.50`. `float` and `int` give the number behind it."""

    value: float

    def __new__(cls, text: str, value: float) -> Self:
        cell = super().__new__(cls, text)
        cell.value = value
        return cell

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)


def parse_float(spelling: str) -> float:
    """Parses a float and keeps its spelling, or returns a plain float if Python would spell it the same way."""
    value = float(spelling)
    return value if repr(value) == spelling else SpelledFloat(value, spelling)


def spell_float32(rows: Iterable[dict[Any, Any]], columns: Sequence[Any]) -> Iterator[dict[Any, Any]]:
    """Gives float32 columns their short spelling, such as 19.9, which Python would print as 19.899999618530273."""
    for row in rows:
        for name in columns:
            if isinstance(value := row.get(name), float):
                row[name] = SpelledFloat(value, str(np.float32(value)))
        yield row


def formatted(value: float, code: str) -> str:
    """Formats a number by an Excel format code, without colours or padding. A code that hides it is ignored."""
    tokens, signed = _section(value, _sections(code))
    text = _rendered(Decimal(_general(abs(value))), tokens).strip()
    if not text or (not value and text.endswith("-")):  # accounting formats show zero as a dash
        return _general(value)
    return f"-{text}" if signed and value < 0 and re.search("[1-9]", text) else text


def _general(value: float) -> str:
    """Formats a number as Excel's General format does, with 15 significant digits."""
    return str(int(value)) if value == int(value) and abs(value) < 1e21 else f"{value:.15g}"


@lru_cache(maxsize=256)
def _sections(code: str) -> list[Tokens]:
    """Splits a format code into its sections for positive numbers, negative numbers and zero, without that for text."""
    sections: list[Tokens] = [()]
    for token in _TOKEN.findall(code[:255]):  # Excel's own limit
        if token == ";":
            sections.append(())
        else:
            sections[-1] += (token,)
    return [section for section in sections[:3] if "@" not in section] or [()]


def _section(value: float, sections: list[Tokens]) -> tuple[Tokens, bool]:
    """Returns the section that applies to `value`, and whether a negative value needs a minus sign added."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, section)), None) for section in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or getattr(operator, _COMPARISONS[condition[1]])(value, float(condition[2])):
                return section, "-" not in map(_literal, section)
        return (), True
    if value < 0:
        at = 1
    elif value == 0:
        at = 2
    else:
        at = 0
    if at >= len(sections):
        return sections[0], True
    return sections[at], not {"-", "("} & set("".join(map(_literal, sections[at])))  # colour alone shows no sign


def _rendered(number: Decimal, tokens: Tokens) -> str:
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(_general(float(number)) if token.lower() == "general" else _literal(token) for token in tokens)
    start, end = min(places[0], tokens.index(".") if "." in tokens else places[0]), places[-1] + 1
    if tail := re.match(r"/?\d+|,+", "".join(tokens[end:])):  # a fixed denominator, or thousands
        end += len(tail[0])
    body = tokens[start:end]
    number *= 100 ** tokens.count("%")
    marker = next((token for token in body if token.lower() in ("e+", "e-")), None)
    if marker:
        text = _scientific(number, body, marker)
    elif "/" in body and "." not in body and (set(body) & {"?", "#"}):
        text = _fraction(number, body)
    else:
        text = _decimal(number, body)
    return "".join([*map(_literal, tokens[:start]), text, *map(_literal, tokens[end:])])


def _literal(token: str) -> str:
    if token.startswith("["):  # a currency and its locale, as in [$€-407], or else a colour or a condition
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    if token.startswith(("_", "*")):
        return ""
    return token[1:] if token.startswith("\\") else token.strip('"')


def _decimal(number: Decimal, body: Tokens) -> str:
    while body[-1:] == (",",):  # each comma at the end stands for a thousand
        number, body = number / 1000, body[:-1]
    before, after = (body[: body.index(".")], body[body.index(".") + 1 :]) if "." in body else (body, ())
    rounded = _ROUNDING.quantize(number, Decimal(10) ** -sum(token in _DIGITS for token in after))
    whole, _, decimals = f"{rounded:f}".partition(".")
    decimals = decimals.rstrip("0").ljust(after.count("0"), "0")
    return _whole(whole, before) + (f".{decimals}" if decimals else "")


def _whole(digits: str, tokens: Tokens) -> str:
    """Fills the digit placeholders from the right, keeping any text between them, as in `000-0000`."""
    digits = digits.lstrip("0").zfill(tokens.count("0") or 1)
    if "," in tokens:
        return re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
    text = ""
    for token in reversed(tokens):
        if token in _DIGITS:
            digits, text = digits[:-1], digits[-1:] + text
        else:
            text = _literal(token) + text
    return digits + text


def _scientific(number: Decimal, body: Tokens, marker: str) -> str:
    mantissa, power = body[: body.index(marker)], body[body.index(marker) + 1 :]
    width = max(len(mantissa[: mantissa.index(".")] if "." in mantissa else mantissa), 1)
    exponent = number.adjusted() // width * width if number else 0
    if Decimal(_decimal(number.scaleb(-exponent), mantissa).replace(",", "")) >= 10**width:  # 9.99 rounds to 10.0
        exponent += width
    sign = "-" if exponent < 0 else marker[1].replace("-", "")
    return f"{_decimal(number.scaleb(-exponent), mantissa)}{marker[0]}{sign}{_whole(str(abs(exponent)), power)}"


def _fraction(number: Decimal, body: Tokens) -> str:
    above, _, below = "".join(map(_literal, body)).partition("/")
    if below.isdigit() and int(below):
        numerator, denominator = round(number * int(below)), int(below)
    else:
        numerator, denominator = Fraction(number).limit_denominator(max(10 ** len(below) - 1, 1)).as_integer_ratio()
    if " " not in above:
        return f"{numerator}/{denominator}"
    whole, numerator = divmod(numerator, denominator)
    return f"{whole or ''} {numerator}/{denominator}".strip() if numerator else str(whole)
