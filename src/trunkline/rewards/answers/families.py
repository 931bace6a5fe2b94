"""Reads the parameters of a family of answers, such as "2k + 1 for any integer k", and renames them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from trunkline.rewards.answers.notation import as_latex, split
from trunkline.rewards.answers.structure import CONDITION

SHIFTS = (0, 1, -1, 2, -2)

_FILLER = r"\b(?:all|any|some|every|each|an?(?= [a-z-]{3})|the|arbitrary|fixed|is|are|being|numbers?|values? of|in)\b"
_DOMAINS = {
    "": "",
    "Z": r"integers?(?: ?constants?)?|Z",
    "R": r"(?:reals?)? ?(?:constants?)?|R",
    "from 1": r"positive integers?|naturals?|N|[NZ][_^](?:[+*]|>0)",
    "from 0": r"non-?negative integers?|N_0|Z_\\ge0",
    "positive": r"positive (?:reals?|constants?)|R[_^](?:\+|>0)",
    "Q": r"rationals?|Q",
    "positive Q": r"positive rationals?|Q[_^](?:\+|>0)",
    "C": r"complex|C",
}
_LETTER = re.compile(r"\\(?:begin|end|mathbb)\{\w+\}|\\[A-Za-z]+|[A-Za-z]{4,}|\b(?:or|and|if|for|is|odd)\b|([A-Za-z])")


@dataclass(frozen=True)
class Constraint:
    domains: Mapping[str, str] = field(default_factory=dict)  # parameter -> its domain, a key of _DOMAINS
    limits: tuple[str, ...] = ()  # the other conditions, such as "c > 0" and "n is even"


def read_condition(text: str) -> Constraint:
    domains: dict[str, str] = {}
    limits, following = [], ""
    for clause in reversed(split(text, rf",|\band\b|{CONDITION}")):
        if counter := re.fullmatch(r"(?:(?:all|any|some|an|integers?) )*([kmn]) ?\\ge ?([01])", clause):
            domains[counter[1]] = f"from {counter[2]}"
        elif declared := _declaration(clause):
            following = declared[1] or following  # in "a, b \in Z", a has the domain of b
            domains[declared[0]] = following
        else:
            limits.append(re.sub(r"^(?:(?:all|any|some|an?|real|constant|number) )+(?=[a-z] ?[<>\\])", "", clause))
    return Constraint(domains, tuple(reversed(limits)))


def pi_multiplier(text: str) -> str | None:
    """Returns the k of "kπ" if it is the only letter in `text` apart from x. Such a k stands for any integer."""
    found = set(re.findall(r"(?<![a-z])([kmn]) ?\\pi|\\pi ?([kmn])(?![a-z^_])", as_latex(text)))
    names = {before or after for before, after in found}
    return names.pop() if len(names) == 1 and letters(text) - {"x"} == names else None


def letters(text: str) -> set[str]:
    return set(_LETTER.findall(as_latex(text))) - {""}


def substituted(text: str, values: Mapping[str, str]) -> str:
    return _LETTER.sub(lambda match: values.get(match[1], match[0]), as_latex(text)) if values else text


def changes_of_parameter(letter: str, gold_domain: str, answer_domain: str) -> Iterator[str]:
    """Yields expressions in the gold's parameter `letter` that each cover the domain of the answer's parameter."""
    if {gold_domain, answer_domain} == {"from 0", "from 1"}:
        yield f"{{({letter}{'+' if gold_domain == 'from 0' else '-'}1)}}"
    elif gold_domain in (answer_domain, "") or (not answer_domain and gold_domain in ("Z", "R")):
        yield letter
        if gold_domain == answer_domain and gold_domain in ("Z", "R"):
            yield from (f"{{({sign}{letter}{shift:+})}}" for shift in SHIFTS for sign in ("", "-"))


def _declaration(clause: str) -> tuple[str, str] | None:
    """Returns the letter and the domain of a clause such as "k ∈ Z", "any integer k" or "c is a constant"."""
    words = re.sub(_FILLER, " ", re.sub(r"\\mathbb|[{}]", "", re.sub(r"\\in(?![a-z])", " ", clause)))
    words = " ".join(re.sub(r" ?([_^>]|\\ge) ?", r"\1", words).split())
    for pattern in (r"(?P<letter>[A-Za-z])(?: (?P<domain>.*))?", r"(?P<domain>.*) (?P<letter>[A-Za-z])"):
        if match := re.fullmatch(pattern, words):
            for domain, names in _DOMAINS.items():
                if re.fullmatch(names, match["domain"] or ""):
                    return match["letter"], domain
    return None
