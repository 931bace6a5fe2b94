"""Parses the outermost structure of a mathematical answer, such as a set, a tuple or an equation.

It also recognises *literals*, which only look like algebra: numerals with a base, and chemical formulas.
"""

import functools
import itertools
import re
from dataclasses import dataclass

from trunkline.rewards.answers.notation import MAX_NESTING, enclosed, listed, masked, nesting, split
from trunkline.rewards.answers.quantities import SMALL_NUMBERS

MAX_SIGNS = 4  # the most ± signs that are expanded, since each doubles the members

GREEK = r"\\(?:var)?(?:alpha|beta|gamma|delta|epsilon|theta|lambda|mu|rho|sigma|tau|phi|psi|omega|ell)(?![a-z])"
VARIABLE = rf"(?:[A-Za-z]|{GREEK})(?:_ ?(?:\w|\{{[^{{}}]*\}}))?"
COMPARISON = r"<|>|\\(?:le|ge|ne)(?![a-z])"
CONDITION = r"\b(?:if|when|whenever|for|where|with|such that)\b|\\forall|(?=\botherwise\b)"

_NAME = re.compile(
    rf"{VARIABLE}(?: ?\([\w, ]+\))?|(?:\\angle ?)?[A-Z]{{1,4}}|\|[A-Z]{{2}}\||\\[a-z]+ ?\{{\w+\}}"
    r"|[A-Za-z]{3,}(?: [A-Za-z]+)*(?: \d)?|[a-z]'+(?:\([a-z]\))?|d[a-z]/d[a-z]|\\frac\{d[a-z]\}\{d[a-z]\}"
)
_PART = re.compile(r"(?:^|(?<=[\s,;]))(?:\(([a-h1-9]|i{1,3}|iv)\)|([a-h])\)):? (?![-+*/=^])")
_ENVIRONMENT = re.compile(r"(\\\{ ?)?\\begin\{(\w+)\*?\}(?:\{[lcr| ]+\})?((?:(?!\\begin).)*)\\end\{\2\*?\}")
_DECLARATION = re.compile(
    rf"(?:, ?|(?<![-+*/=]) \(?|\()((?:{VARIABLE}, ?)*({VARIABLE}) ?(?:(?P<bound>{COMPARISON}) ?-?\d+|\\in ?"
    rf"(?:\\mathbb\{{\w\}}|[NZQR])(?:[_^](?:[+*0]|\{{[^{{}}]*\}}))?))\)?$"
)
_SEPARATOR = r"[;,](?: ?(?:and|or)\b)?|\b(?:and|or)\b"

_NUMERAL = r"\(?(?P<digits>\d[\dA-F.]*|[A-F][\dA-F]+)\)?_(?:\{ ?(?P<base>\w+) ?\}|(?P<bare_base>\d+))"
_COUNT = r"(?:_\{\d+\}|_?\d+)"
_FORMULA = rf"(?P<formula>(?:[A-Z][a-z]?{_COUNT}?|\((?:[A-Z][a-z]?{_COUNT}?)+\){_COUNT}){{2,}}+)"
_LITERAL = re.compile(rf"(?<![A-Za-z\\])(?:{_NUMERAL}|{_FORMULA})")


@dataclass(frozen=True)
class Value:
    """A number, an expression or words."""

    text: str


@dataclass(frozen=True)
class Collection:
    """An unordered collection: a set, a list of roots, or the cases of a function."""

    members: tuple[str, ...]
    is_choice: bool = False  # joined by "or", or written as a set


@dataclass(frozen=True)
class Ordered:
    """A point, an interval, a vector, a ratio, or a matrix as its rows."""

    kind: str  # the two brackets, or "row", "column", "matrix", "ratio" or "sequence"
    members: tuple[str, ...]


@dataclass(frozen=True)
class NamedValues:
    """Values with different names, as in "x = 1, y = 2" and "(a) 1 (b) 2"."""

    names: tuple[str, ...]
    members: tuple[str, ...]
    has_order: bool  # whether the order is meaningful, as in a tuple


@dataclass(frozen=True)
class Equation:
    sides: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """Returns the names that are given a value: x in "x = 1 + 1 = 2", and none in "x + y = 2"."""
        return tuple(itertools.takewhile(_NAME.fullmatch, self.sides[:-1]))


@dataclass(frozen=True)
class Inequality:
    sides: tuple[str, ...]
    signs: tuple[str, ...]


@dataclass(frozen=True)
class Conditional:
    """A value with the condition that follows its "if", "for" or "where"."""

    value: str
    condition: str

    @property
    def is_about_variable(self) -> bool:
        """Returns whether the condition restricts a variable, as in "2n for odd n" but not "$18 for a pen"."""
        return bool(re.search(r"(?<![\w'])[b-z]\b|\ba ?[<>=\\]|otherwise|^(?:odd|even)$", self.condition))


Structure = Value | Collection | Ordered | NamedValues | Equation | Inequality | Conditional


@functools.lru_cache(maxsize=4096)
def read_structure(text: str) -> Structure:
    text = text.strip(" ,.;")
    if nesting(text) > MAX_NESTING:
        return Value(text)
    for reader in (_parts, _conditions, _members, _signs, _relation, _environment, _brackets):
        if structure := reader(text):
            return structure
    ratio = split(text, ":")
    return Ordered("ratio", tuple(ratio)) if len(ratio) > 2 else Value(text)


def set_builder(text: str) -> tuple[str, str] | None:
    """Returns the two halves of a set such as "{2k | k ∈ Z}", or None for any other text.

    The first half is empty if it only names a real variable, as in "{x | x > 0}".
    """
    found = enclosed(text)
    halves = split(found[1], r"\\mid(?![a-z])|\||:", limit=1) if found and found[0] == "{}" else []
    if len(halves) < 2:
        return None
    is_variable = re.fullmatch(rf"{VARIABLE}(?: ?\\in ?(?:\\mathbb\{{R\}}|R))?", halves[0])
    return "" if is_variable else halves[0], halves[1]


def literals(text: str) -> list[str]:
    """Returns the numerals with a base and the chemical formulas in `text`, sorted and in a canonical spelling."""
    return sorted(filter(None, map(_spelling, _LITERAL.finditer(text))))


def is_literal(text: str) -> bool:
    match = _LITERAL.fullmatch(text)
    return bool(match and _spelling(match))


def _spelling(match: re.Match[str]) -> str | None:
    if formula := match["formula"]:  # without a count, it may be a product or a line segment
        return re.sub(r"[_{}]", "", formula) if re.search(r"\d", formula) else None
    base = match["base"] or match["bare_base"]
    return f"{match['digits']}_{SMALL_NUMBERS.get(base, base)}"


def _parts(text: str) -> NamedValues | None:
    """Parses an answer with labelled parts, such as "(a) 1 (b) 2"."""
    labels = list(_PART.finditer(text))
    if len(labels) < 2 or labels[0].start():
        return None
    ends = [label.start() for label in labels[1:]] + [len(text)]
    values = [text[label.end() : end].strip().removesuffix(" and") for label, end in zip(labels, ends, strict=True)]
    names = [label[1] or label[2] for label in labels]
    places = [f"part {sorted(names).index(name)}" for name in names]  # so that (a) matches (1)
    return NamedValues(tuple(places), tuple(values), names == sorted(names))


def _conditions(text: str) -> Structure | None:
    """Parses one value with its condition, or several, as in "1 if n is odd, 2 if n is even"."""
    mask = masked(text)
    markers = [marker for marker in re.finditer(CONDITION, mask) if marker.start()]
    if not markers:
        declared = _DECLARATION.search(text)
        if declared and declared[2] in (value := text[: declared.start()]):
            is_region = re.search(rf"{COMPARISON}|\\in|\b(?:or|and)$|^{re.escape(declared[2])} ?=", value)
            return None if declared["bound"] and is_region else Conditional(value, declared[1])
        aside = re.fullmatch(rf"(.+) \(((?:{CONDITION}).*|.*\b(?:odd|even|constant))\)", text)
        return Conditional(aside[1], aside[2]) if aside else None
    for first, second in itertools.pairwise(markers):
        between = mask[: second.start()].rstrip(" ,")
        if separators := list(re.compile(_SEPARATOR).finditer(between, first.end())):
            cut = next((found for found in separators if found[0].startswith(";")), separators[-1])
            if cut.end() < len(between):
                rest = read_structure(text[cut.end() :])
                others = rest.members if isinstance(rest, Collection) else (text[cut.end() :],)
                return Collection((text[: cut.start()], *others))
    return Conditional(text[: markers[0].start()], text[markers[0].end() :])


def _members(text: str) -> Structure | None:
    for separator in (";", r"\bor\b"):
        if len(groups := split(text, separator)) > 1:
            if separator == ";":
                return _record(groups) or Collection(_expanded(groups))
            lists = [[group] if isinstance(read_structure(group), NamedValues) else listed(group) for group in groups]
            return Collection(_expanded([member for members in lists for member in members]), is_choice=True)
    members = listed(text)
    if len(members) > 1 and r"\ldots" in members:
        return Ordered("sequence", tuple(members))
    return (_record(members) or Collection(_expanded(members))) if len(members) > 1 else None


def _record(members: list[str]) -> NamedValues | None:
    equations = [_relation(member) for member in members]
    named = [equation for equation in equations if isinstance(equation, Equation) and equation.names]
    pairs = [(name, equation.sides[-1]) for equation in named for name in equation.names]
    names = [name for name, _ in pairs]
    if len(named) < len(members) or len(set(names)) < len(names):
        return None
    return NamedValues(tuple(names), tuple(value for _, value in pairs), names == sorted(names))


def _with_shared_name(members: list[str]) -> list[str]:
    """Copies the first member's name to the others, as in "x = 1, 2" and "(x, y) = (1, 2), (3, 4)"."""
    name = re.match(rf"(?:{VARIABLE}|\([a-z, ]+\)) ?(?:=|\\ne(?![a-z]))", members[0]) if members else None
    if not name or any(re.search(rf"=|{COMPARISON}", member) for member in members[1:]):
        return members
    return [members[0], *(f"{name[0]} {member}" for member in members[1:])]


def _signs(text: str) -> Collection | None:
    members = _expanded([text])
    return Collection(members) if len(members) > 1 else None


def _expanded(members: list[str]) -> tuple[str, ...]:
    """Expands each ± into both signs. The signs in one member vary independently, unless a ∓ ties them together."""
    expanded = []
    for member in _with_shared_name(members):
        first, *pieces = re.split(r"\\(pm|mp)(?![a-z]) ?", member)
        signs, rests = pieces[::2], pieces[1::2]
        if not 0 < len(signs) <= MAX_SIGNS or "\\{" in first:  # a set expands its own members
            expanded.append(member)
            continue
        tied = [["+-"[(sign == "mp") ^ flip] for sign in signs] for flip in (0, 1)]
        for choice in tied if "mp" in signs else itertools.product("+-", repeat=len(signs)):
            expanded.append(first + "".join(sign + rest for sign, rest in zip(choice, rests, strict=True)))
    return tuple(expanded)


def _relation(text: str) -> Structure | None:
    if signs := re.findall(COMPARISON, masked(text)):
        sides = split(text, COMPARISON)
        return Inequality(tuple(sides), tuple(signs)) if len(sides) == len(signs) + 1 else None
    exact, *rounded = split(text, r"≈(?= ?-?\d+(?:\.\d+)?[^\d=]*$)") or [text]
    if rounded and "≈" not in exact and not _NAME.fullmatch(exact):
        return read_structure(exact)
    sides = split(text, r"=|≈|\\in(?![a-z])|(?<=[A-Za-z]{3}):|(?<=[a-z]{3} \d):")
    if len(sides) < 2:
        return None
    names, values = _brackets(sides[0]), _brackets(sides[-1])
    if isinstance(names, Ordered) and all(map(_NAME.fullmatch, names.members)):
        if isinstance(values, Ordered) and len(names.members) == len(values.members):
            return NamedValues(names.members, values.members, has_order=True)
        if isinstance(values, Collection):
            return Collection(tuple(f"{sides[0]} = {member}" for member in values.members))
        return read_structure(sides[-1])
    if re.fullmatch(VARIABLE, sides[-1]) and not re.search("[A-Za-z]", sides[0]):  # as in "3 = x"
        sides.reverse()
    return Equation(tuple(sides))


def _environment(text: str) -> Structure | None:
    if not (match := _ENVIRONMENT.fullmatch(text)):
        return None
    rows = [split(row, "&") for row in split(match[3], r"\\\\(?:\[\w+\])?")]
    if match[2] in ("pmatrix", "bmatrix", "matrix") and not match[1]:
        if len(rows) == 1:
            return Ordered("row", tuple(rows[0]))
        if all(len(row) == 1 for row in rows):
            return Ordered("column", tuple(row[0] for row in rows))
        return Ordered("matrix", tuple(f"({', '.join(row)})" for row in rows))
    if match[2] == "vmatrix":
        return None
    lines = [" if ".join(row) if match[1] or "cases" in match[2] else " ".join(row) for row in rows]
    return read_structure("; ".join(line.replace(" if =", " =") for line in lines))


def _brackets(text: str) -> Structure | None:
    if not (found := enclosed(text)):
        return None
    brackets, inside = found
    if brackets == "{}":
        if builder := set_builder(text):
            return Conditional(*builder) if builder[0] else read_structure(builder[1])
        content = read_structure(inside) if inside else None
        return Collection(content.members, is_choice=True) if isinstance(content, Collection) else content
    members = listed(inside, in_brackets=True)
    return Ordered(brackets, tuple(members)) if len(members) > 1 else None
