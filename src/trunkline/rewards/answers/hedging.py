"""Detects whether a text denies an answer that it has marked, retracts it, or offers other answers with it.

A *mark* is an explicitly flagged answer, such as a box or "the answer is".
"""

import re

CONTEXT_CHARACTERS = 120  # how much text next to a mark is searched

_FILLER = (
    r"or|and|else|either|maybe|perhaps|possibly|alternatively|otherwise|also|even|the|final|answer|is|it|could|might"
    r"|may|be|text|q?quad|[a-z](?:_\d)?\s*=|(?:\d\d?|[a-j])[.)]"
)
_LABEL = r"(?:option|guess|candidate|possibility|choice|answer) \w:"
_ONLY_FILLER = re.compile(rf"(?:\W|\b{_LABEL}|\b(?:{_FILLER})(?![a-z]))*+", re.I)
_PUNCTUATION = r"[\s$*:,(\[\\]*"  # what may stand between a word and the answer that it introduces
_HEDGE = (
    r"\b(?:alternatively|(?:it|this|that|answer|result) (?:could|might|may|can(?= also))(?: also| even| well)? be"
    r"|(?:another|other|alternative) (?:possible )?(?:answer|possibility|guess|candidate)(?: is| would be)?)"
)
_SOFTENERS = r"(?:,? (?:else|maybe|perhaps|possibly|even|also|alternatively|it is|it's|the answer is))*"
_ENDS_IN_HEDGE = re.compile(rf"(?:{_HEDGE}|\b(?:or|maybe|perhaps|possibly)){_SOFTENERS}{_PUNCTUATION}$", re.I)
_GUESSES = re.compile(
    r"\b(?:possible answers|possibilities|candidates|guesses|answer (?:is|could be) (?:either|one of))\b", re.I
)
_VERDICT = re.compile(r"\b(?:so|thus|therefore|hence|only|final|correct|actually|wait|answer is)\b", re.I)
_OFFER = re.compile(
    rf"(?:(?:\A|[.!?\n])[\s$*,.()\\\]]{{0,12}}(?:or|maybe|perhaps|possibly)\b|{_HEDGE}){_SOFTENERS}{_PUNCTUATION}"
    r"(?:(?:boxed\{)?(?P<number>-?\d[\d.,/]*+%?)(?! ?(?:[-+*×÷=^]|[x/] |\\times|\\cdot) ?[\d$(])"
    r"|(?P<name>(?-i:[A-Z][a-z]*))[*$)]*(?:\.|$))",
    re.I | re.M,
)
_DENIED_BEFORE = re.compile(
    r"(?:\bnot|n['’]t|\bnever|\bcannot|\brather than|\binstead of|\bexcept|\\neq?|≠|不是)"
    r"(?: (?:be|equals?|to|exactly|simply|just))*[\s$*:(\[\\]*$",
    re.I,
)
_WRONG = r"(?: wrong| incorrect|(?: not|n't) (?:correct|right|the answer))"
_DENIED_AFTER = re.compile(rf"[ $*\\)\],]*(?:which )?(?:is|was|would be){_WRONG}", re.I)
_RETHINKING = re.compile(
    r"(?:^|[.!?]\s)\W{0,4}(?:but )?(?:wait|actually|no,|oops|correction|on second thought)(?!\w)", re.I | re.M
)
_RETRACTION = re.compile(
    r"\b(?:(?:that|this|it)(?: is| was|'s) (?:wrong|incorrect|not right|not correct)|I made an? (?:mistake|error)"
    r"|I mis(?:counted|calculated|read))|\b(?:actually|no|wait),? it(?: is|'s| should be) (?=\W{0,3}\d)",
    re.I,
)


def side_by_side(before: str, gap: str) -> bool:
    """Returns whether two marks are offered together. `before` precedes the first, and `gap` lies between them."""
    if _ONLY_FILLER.fullmatch(gap):
        return True
    if _RETHINKING.search(gap):
        return False
    return bool(
        _ENDS_IN_HEDGE.search(gap[-CONTEXT_CHARACTERS:]) or (_GUESSES.search(before) and not _VERDICT.search(gap))
    )


def is_denied(before: str, after: str) -> bool:
    """Returns whether the text around a mark denies it, as in "not 42" and "42 is wrong"."""
    return bool(_DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after))


def other_offers(after: str) -> list[str]:
    """Returns the unmarked alternatives that follow a mark, as in "or 43" and "It could also be 43"."""
    return [match["number"] or match["name"] for match in _OFFER.finditer(after)]


def rethinks(after: str) -> bool:
    """Returns whether the text has a second thought: a sentence that starts with a word such as "wait"."""
    return bool(_RETHINKING.search(after))


def retracts(after: str) -> bool:
    """Returns whether the text after a mark retracts it. A second thought that only checks the answer does not."""
    thought = _RETHINKING.search(after)
    return bool(thought and _RETRACTION.search(after, thought.start()))
