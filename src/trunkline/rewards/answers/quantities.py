"""Parses a number as people write it into an exact fraction and a unit."""

import re
from dataclasses import dataclass
from fractions import Fraction

from trunkline.rewards.answers.direction_words import Directions
from trunkline.rewards.answers.notation import FUNCTIONS
from trunkline.rewards.answers.units import Label, read_label

_SMALL_NAMES = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen"""
_TENS_NAMES = "twenty thirty forty fifty sixty seventy eighty ninety"
SMALL_NUMBERS = {name: value for value, name in enumerate(_SMALL_NAMES.split())}
SMALL_NUMBERS |= {name: 10 * value for value, name in enumerate(_TENS_NAMES.split(), 2)}
_ILLIONS = "m b tr quadr quint sext sept oct non dec"
_SCALES = {"hundred": 100, "thousand": 10**3, "lakh": 10**5, "crore": 10**7}
_SCALES |= {f"{name}illion": 1000**power for power, name in enumerate(_ILLIONS.split(), 2)}
# These words may follow digits, but are not part of a number that is spelled out.
_MAGNITUDES: dict[str, int | Fraction] = {name + plural: n for name, n in _SCALES.items() for plural in ("", "s")}
_MAGNITUDES |= {name + "th" + plural: Fraction(1, n) for name, n in _SCALES.items() for plural in ("", "s")}
_MAGNITUDES |= {"tens": 10, "tenth": Fraction(1, 10), "tenths": Fraction(1, 10), "grand": 10**3, "lac": 10**5}
_MAGNITUDES |= {"lacs": 10**5, "mn": 10**6, "mln": 10**6, "bn": 10**9, "bln": 10**9, "tn": 10**12, "googol": 10**100}
_MAGNITUDES |= {"百": 100, "千": 10**3, "万": 10**4, "萬": 10**4, "만": 10**4, "亿": 10**8, "億": 10**8, "억": 10**8}
_MONEY_MAGNITUDES = {"k": 10**3, "m": 10**6, "mm": 10**6, "b": 10**9, "t": 10**12}  # as in $5k
# A question may ask for the count of these units (7 dozen is 7), or for their value (84).
_MULTIPLES = {"%": Fraction(1, 100), "dozen": Fraction(12), "pair": Fraction(2)}
_PARTS = {"half": 2, "halves": 2, "third": 3, "thirds": 3, "quarter": 4, "fourth": 4, "fourths": 4, "fifths": 5}

_NAME = "|".join([*SMALL_NUMBERS, *_SCALES])
SPELLED = re.compile(
    rf"\b(?:(?:negative|minus) )?(?:{'|'.join(SMALL_NUMBERS)})(?:(?:[ -]|(?<=hundred) and )(?:{_NAME}))*"
    rf"(?:[ -](?:{'|'.join(_PARTS)}))?\b",
    re.I,
)
# These words change a value, whether they come before or after it.
OPERATION = (
    r"half|halved|twice|thrice|(?:doubl|tripl|quadrupl)ed?|negat(?:ive|ed)|minus|inverse|reciprocal|squared|cubed"
    r"|factorial"
)
_SIZE = (
    rf"{'|'.join(_MAGNITUDES)}|halves|(?:third|(?:four|fif|six|seven|eigh|nin|twelf|\w+teen|\w+tie)th)s"
    r"|\w*(?:illion|illiard|illon|ilh[õã]|ilion|iliard)\w*|mil|mille|mila|mio|mrd|tausend|тыс\w*|млн|млрд|милли[оа]\w+"
    r"|score|gross|myriads?|per-?mille"
)
# Even after a box, these closing words are part of the number.
RESCALING = re.compile(rf"\(?(?:in )?(?:{OPERATION}|{_SIZE}|K)(?: of [a-z]+)?(?:\)|$)")
# After a number, these words change its value or retract it, so they are not a unit.
MODIFIER = re.compile(
    rf"or|and|not|to|plus|minus|over|half|squared|cubed|root|maybe|perhaps|wrong|incorrect|{FUNCTIONS}|{_NAME}|{_SIZE}",
    re.I,
)
# These phrases change or retract a value, limit it to some cases, or add other values to it.
QUALIFIER = re.compile(
    r"\b(?:(?:if|unless|for|when) (?:all |any )?(?:odd|even|prime|[a-z] (?:is )?(?:odd|even|prime))|otherwise"
    r"|(?:or|and) (?:all|any|every|its|multiples|powers|permutations|cyclic|so on|[b-z] is)|etc|mod|modulo"
    rf"|is (?:not an?|impossible)|in (?:{_SIZE})|per mille|(?:times|point|choose) (?:{_NAME})"
    r"|(?:more|less) than [b-z]|below zero|up to (?:order|permutation|sign|symmetry)"
    # These count only where the phrase ends: "5 negative" is not 5, but "5 negative roots" is.
    rf"|(?:{OPERATION}|{_SIZE}|at (?:most|least)|onwards?"
    r"|(?:or|and) (?:more|less|so|up|over|under|above|below))(?= ?(?:[,.;)]|$)))\b",
    re.I,
)
_MAGNITUDE = rf"(?:{'|'.join(_MAGNITUDES)})(?![a-z])"
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+|\d{1,3}(?:[ ]\d{3})+|\d{1,2}(?:,\d\d)+,\d{3}|\d+)(?:\.\d+)?|\.\d+"
_QUANTITY = re.compile(
    rf"""(?:(?:about|approximately|approx\.?|around|roughly|exactly|≈|~)\s*)?
    (?P<sign>[-+]|negative\s|minus\s)?\s*(?P<currency>[$€£¥₹]|(?:usd|eur|gbp)|rs\.?)?\s*(?P<late_sign>-)?
    (?: (?P<whole>\d+\s*(?=\\frac)|\d+\s+(?:and\s)?)?
        (?: \\frac\s*(?:\{{\s*(?P<top>-?(?:{_DECIMAL}))\s*\}}|(?P<top1>\d))
                  \s*(?:\{{\s*(?P<bottom>-?(?:{_DECIMAL}))\s*\}}|(?P<bottom1>\d))
          | (?P<top2>{_DECIMAL})\s*/\s*(?P<bottom2>{_DECIMAL}) )
      | (?P<decimal>{_DECIMAL})
        (?: e(?P<power>[-+]?\d{{1,3}}) | \s*(?:\\times|\\cdot|[x*])\s*10\^[{{(]?(?P<power2>[-+]?\d{{1,3}})[}})]? )? )
    (?: (?:st|nd|rd|th)\b | (?P<scale>(?:[ -]?(?:{_MAGNITUDE}))+)
      | (?(currency)[ ]?(?P<short_scale>{"|".join(_MONEY_MAGNITUDES)})\b|(?!)) )?
    (?P<rest>.*)""",
    re.I | re.X,
)
_NO_SEPARATORS = str.maketrans("", "", ", ")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\overline ?\{(\d+)\}")


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    label: Label
    is_rounded: bool = False  # written to a float's full precision
    directions: Directions = frozenset()  # set only for a gold answer

    def equals(self, other: "Quantity") -> bool:
        """Compares two quantities. A unit may be left out but not changed, so 50% equals both 50 and 0.5."""
        if not self.label.agrees(other.label):
            return False
        mine, theirs = self._readings(other), other._readings(self)
        slack = Fraction(1, 10**12) if self.is_rounded or other.is_rounded else Fraction(0)
        return any(abs(a - b) <= slack * min(abs(a), Fraction(1)) for a in mine for b in theirs)

    def _readings(self, other: "Quantity") -> list[Fraction]:
        multiple = None if other.label.unit else _MULTIPLES.get(self.label.unit or "")
        if multiple and other.label.nouns:  # 5 dozen eggs are not 5 eggs
            return [self.value * multiple]
        return [self.value, self.value * multiple] if multiple and self.label.unit != "pair" else [self.value]


def read_quantity(text: str) -> Quantity | None:
    """Parses `text`, in plain notation, as one number with its unit. Returns None if it holds anything else."""
    if spelled := SPELLED.match(text):
        text = _in_digits(spelled[0]) + text[spelled.end() :]
    match = _QUANTITY.fullmatch(_REPEATING.sub(_as_fraction, text)) if len(text) < 400 else None
    if not match:
        return None
    label = _label(match["rest"], match["currency"] or "")
    value = _value(match) if label else None
    if label is None or value is None:
        return None
    return Quantity(value, label, bool(re.search(r"\.\d{12}", match["decimal"] or "")))


def labelled(text: str) -> tuple[str, Label]:
    """Splits `text` into an expression and the unit or nouns after it. A single letter counts as a variable."""
    match = re.search(r"(?:(?<=[\d})!])|(?<=pi)|(?<=\b[a-z])) (?:[A-Za-zμ]{2}|[%$€£]).*", text)
    label = _label(match[0]) if match else None
    return (text[: match.start()], label) if match and label else (text, Label())


def is_term(text: str) -> bool:
    """Returns whether `text` could be a number times a variable, as "2m" and "2 s^2" could."""
    return bool(re.fullmatch(r"[^$€£¥₹°]*[\d}] ?/? ?[A-Za-z](?:\^\S+)?(?: [A-Za-z](?:\^\S+)?)*", text))


def _label(rest: str, currency: str = "") -> Label | None:
    """Parses the words after a number. Returns None if they change its value or retract it."""
    if any(map(MODIFIER.fullmatch, re.findall(r"[^\W\d]+", rest))) or QUALIFIER.search(rest):
        return None
    return read_label(rest, currency)


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, fixed, period = repeating.groups()
    value = Fraction(int(whole + fixed + period) - int(whole + fixed or 0), (10 ** len(period) - 1) * 10 ** len(fixed))
    return f"{value.numerator}/{value.denominator}"


def _value(match: re.Match[str]) -> Fraction | None:
    def number(*groups: str) -> Fraction:
        written = next((match[group] for group in groups if match[group]), "0")
        return Fraction(written.translate(_NO_SEPARATORS).strip("and"))  # of "2 and 1/2"

    if match["decimal"]:
        value = number("decimal") * Fraction(10) ** int(number("power", "power2"))
    elif bottom := number("bottom", "bottom1", "bottom2"):
        value = number("top", "top1", "top2") / bottom
        if match["whole"] and not 0 < value < 1:
            return None
        value += number("whole")
    else:
        return None
    flips = (match["sign"] not in (None, "+")) + bool(match["late_sign"])
    for word in re.findall(_MAGNITUDE, (match["scale"] or "").lower()):
        value *= _MAGNITUDES[word]
    return (-1) ** flips * value * _MONEY_MAGNITUDES.get((match["short_scale"] or "").lower(), 1)


def _in_digits(spelled: str) -> str:
    """Converts a spelled-out number to digits. Words that form no single number, like "one two", are unchanged."""
    total = group = 0
    previous = 100  # the last small number, or 100 where any may follow
    sign = parts = ""
    for word in re.split(r"[ -]", spelled.lower()):
        if word in SMALL_NUMBERS:
            if previous < 20 or (previous < 100 and SMALL_NUMBERS[word] >= 10):
                return spelled
            group, previous = group + SMALL_NUMBERS[word], SMALL_NUMBERS[word]
        elif word in _SCALES:
            group, previous = group * _SCALES[word], 100
            total, group = (total + group, 0) if _SCALES[word] > 100 else (total, group)
        elif word in _PARTS:
            parts = f"/{_PARTS[word]}"
        elif word != "and":
            sign = "-"
    return f"{sign}{total + group}{parts}"
