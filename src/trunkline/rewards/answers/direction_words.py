"""Finds words that give a number its direction, such as "increase" or "north".

An answer may leave these words out, but may not change them.
"""

import re

Directions = frozenset[tuple[str, str]]  # pairs of a scale and a place on it, such as ("change", "up")

_MONTHS = "January February March April May June July August September October November December"
_DAYS = "monday tuesday wednesday thursday friday saturday sunday"
_SCALES = {
    "change": {
        "up": r"increas\w+|gain(?:s|ed)?|profits?|rises?|rose|growth|surplus|markup",
        "down": r"decreas\w+|loss(?:es)?|los[et]s?|falls?|fell|drop(?:s|ped)?|declin\w+|reduc\w+|deficit|discount",
    },
    "amount": {"more": "more|higher|greater|larger", "less": "less|fewer|lower|smaller"},
    "time": {"early": "earlier|early|ago", "late": "later|late"},
    "height": {"up": "upwards?|above", "down": "downwards?|below"},
    "side": {side: rf"(?:the|units?) {side}" for side in ("left", "right")},
    "turn": {"with": r"(?<!counter[- ])(?<!anti[- ])clockwise", "against": r"(?:counter|anti)[- ]?clockwise"},
    "compass": {way: rf"{way}(?:east|west)?(?:wards?)?" for way in ("north", "south")}
    | {way: rf"(?:north|south)?{way}(?:wards?)?" for way in ("east", "west")},
    "era": {"before": "bce?", "after": "(?-i:AD|CE)"},
    "heat": {"celsius": "celsius|(?<=°)c", "fahrenheit": "fahrenheit|(?<=°)f", "kelvin": "kelvin"},
    "month": {name: "(?-i:May)" if name == "May" else f"{name}|(?-i:{name[:3]})" for name in _MONTHS.split()},
    "weekday": {name: name for name in _DAYS.split()},
}
_PLACES = {
    (scale, place): re.compile(rf"\b(?:{words})\b", re.I)
    for scale, places in _SCALES.items()
    for place, words in places.items()
}


def directions(text: str) -> Directions:
    if not re.search(r"[A-Za-z]", text):
        return frozenset()
    return frozenset(place for place, pattern in _PLACES.items() if pattern.search(text))


def contradicts(text: str, expected: Directions) -> bool:
    """Returns whether `text` and `expected` name different places on a scale that both of them use."""
    given = directions(text) if expected else frozenset()
    shared = {scale for scale, _ in given} & {scale for scale, _ in expected}
    return any(scale in shared for scale, _ in given ^ expected)
