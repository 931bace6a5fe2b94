"""Reads the words after a value: its unit, and the nouns that say what it counts."""

import re
from dataclasses import dataclass

from trunkline.rewards.answers.direction_words import directions
from trunkline.rewards.answers.notation import FUNCTIONS

_NAMES = """
    $ usd dollar buck | € eur euro | £ gbp | ¥ yen yuan 元 | ₹ rupee rs | ¢ cent | % percent pct | ° deg degree
    | rad radian | inch inches | ft foot feet | yd yard | mi mile | lb pound | oz ounce | gal gallon | s sec
    | min minute | h hr hour | day | week | month | yr year | mi/h mph | km/h kph | am a.m | pm p.m | dozen | pair
    | Cal | Nm | mM | μM | nM | rpm | bpm | ppm | mpg | tsp | tbsp
"""
_PREFIXES = "p pico | n nano | μ micro | m milli | c centi | k kilo | M mega | G giga | T tera | P peta"
_METRIC = """
    m meter metre | g gram | s second | L liter litre | N newton | J joule | W watt | V volt | A ampere amp | Hz hertz
    | Pa pascal | B byte | b bit | Ω ohm | F farad | H henry | S siemens | C coulomb | T tesla | K kelvin
    | mol mole | cal calorie | eV electronvolt | Wh watt-hour | Ah amp-hour | bps | Bps | Sv | Gy | Bq | Wb
"""
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3", "cu": "^3"}
_PERIODS = {"day", "week", "month", "yr"}
_MONEY = {*"$€£¥₹¢"}
_IRREGULAR = {"people": "person", "children": "child", "men": "man", "women": "woman", "mice": "mouse"}
_IRREGULAR |= {"teeth": "tooth", "geese": "goose"}
_COUNTERS = "个只本条张位名"  # Chinese puts one between a number and its noun
_FUNCTION_WORDS = """
    a an the of in on at by for from with into onto as than so if when while because since after before during each
    every all this that these those which who it its he she they we you i his her their our your my him them is are was
    were be been will would can could do does did has have had but then there here now still only also too again total
    altogether overall together combined left remain remains remaining long tall wide away old worth today respectively
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())
_WORD = re.compile(r"[%°$€£¥₹¢/]|[^\W\d_]+(?:['.-][^\W\d_]+)*\.?(?:\^\{?-?\d\}?)?")
_NO_WORD = re.compile(r"[b-df-hj-np-tv-xz]{3,}(?<!s)|[a-z]x[yz]")


def _groups(table: str) -> list[list[str]]:
    return [group.split() for group in table.split("|")]


def _spellings() -> dict[str, str]:
    """Maps each way to write a unit to its symbol. A symbol keeps its case, as mW and MW differ."""
    units = {}
    for prefix, prefix_name in [["", ""], *_groups(_PREFIXES)]:
        for symbol, *names in _groups(_METRIC):
            units[prefix + symbol] = prefix + symbol
            units |= {prefix_name + name + plural: prefix + symbol for name in names for plural in ("", "s")}
        units[prefix + "l"] = prefix + "L"
    for symbol, *names in _groups(_NAMES):
        units |= {name + plural: symbol for name in (symbol, *names) for plural in ("", "s" if name[1:] else "")}
    units |= {"kwh": "kWh", "KB": "kB", "Kb": "kb", "kms": "km", "kgs": "kg", "cms": "cm", "PM": "pm"}
    return {name: symbol for name, symbol in units.items() if name not in ("B", "b")}  # these may be billions


UNITS = _spellings()


@dataclass(frozen=True)
class Label:
    """The words after a value: its unit and its nouns."""

    unit: str | None = None  # such as "km/h" or "cm^2"
    nouns: frozenset[str] = frozenset()
    may_be_product: bool = False  # whether it has letters that form no word, as in "2 mgh"

    def agrees(self, gold: "Label") -> bool:
        """Returns whether the labels are compatible. Either may leave words out, but neither may change one."""
        if gold.may_be_product:
            return self.nouns == gold.nouns
        mine, theirs = (label.nouns | {label.unit} - {None} for label in (self, gold))
        if self.unit and gold.unit:
            if self.unit != gold.unit and {self.unit, gold.unit} != {"£", "lb"}:
                return False
            mine, theirs = self.nouns, gold.nouns
        return mine <= theirs or theirs <= mine


def unit_of(word: str) -> str | None:
    """Returns the symbol of the unit `word`, or None.

    Case is ignored only if the word as written is not a unit: KM is km, but Mm is not mm.
    """
    return UNITS.get(word) or (UNITS.get(word.lower()) if len(word) > 1 else None)


def read_label(text: str, currency: str = "") -> Label | None:
    """Parses the `text` that follows a value. Returns None if it is algebra, or anything else but words."""
    words = [word.rstrip(".") for word in _WORD.findall(text)]
    if _WORD.sub("", text).strip() or len(words) > 8 or any(re.fullmatch(FUNCTIONS, word) for word in words):
        return None
    if words and not _opens_label(text, words):
        return None
    if any(re.fullmatch("[b-z]", word) and not unit_of(word) for word in words):
        return None
    unit = unit_of(currency.rstrip("."))
    nouns: set[str] = set()
    power, is_rate = "", False
    for index, word in enumerate(words):
        name, _, exponent = re.sub("[{}]", "", word).partition("^")
        is_last = index == len(words) - 1
        if name in _POWERS and not is_last:
            power = _POWERS[name]
        elif name in ("/", "per") or (name in ("a", "an", "each", "every") and not is_last):
            is_rate = True
        elif symbol := "inch" if name == "in" and (is_last or exponent) else unit_of(name):
            symbol += f"^{exponent}" if exponent else power
            if unit is None and not nouns:
                unit = "/" + symbol if is_rate else symbol
            elif unit and not nouns and unit not in _MONEY | {"°", "dozen", "pair", "%"} and symbol not in _PERIODS:
                unit += ("/" if is_rate else " ") + symbol
            elif symbol != unit and unit != "°":  # the direction words tell °C from °F
                nouns.add(symbol)
            power, is_rate = "", False
        elif name.lower() not in FUNCTION_WORDS and not directions(name):
            nouns.add(_stem(name) + (f"^{exponent}" if exponent else power))
    may_be_product = any(_NO_WORD.fullmatch(word) and not unit_of(word) for word in words)
    return Label(unit, frozenset(nouns - {"", "unit", "unit^2", "unit^3"}), may_be_product)


def _opens_label(text: str, words: list[str]) -> bool:
    """Returns whether `text` starts a label, as in "2 cats" and "2cm", and not a product, as in "2x" and "2N"."""
    first = next((word for word in words if word != "/"), "").partition("^")[0]
    if not first:
        return False
    is_apart = text.startswith((" ", "/"))
    if unit_of(first):
        return is_apart or len(first) > 1 or not first.isupper() or first == "L"
    is_word = len(first) > 2 or first in ("sq", "in", "cu", "of") or (first in FUNCTION_WORDS and len(words) > 1)
    return (is_apart and is_word) or "\u3040" <= first[0] <= "\ud7af"


def _stem(noun: str) -> str:
    """Returns the stem that a noun's singular and plural share."""
    if not (noun.isupper() or noun[1:] == noun[1:].lower()):  # a symbol, such as MiB
        return noun
    noun = noun.lower().lstrip(_COUNTERS)
    noun = re.sub(r"(?<!s)s$", "", _IRREGULAR.get(noun, noun))
    return re.sub(r"(?:ie|y|e)$", "", re.sub(r"(?:ve|fe)$", "f", noun))
