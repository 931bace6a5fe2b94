"""Extracts the single value, or the words, that a sentence asserts."""

import re
from typing import NamedTuple

from trunkline.rewards.answers.notation import FUNCTIONS, plain
from trunkline.rewards.answers.quantities import MODIFIER, OPERATION, QUALIFIER, SMALL_NUMBERS, SPELLED, read_quantity
from trunkline.rewards.answers.units import FUNCTION_WORDS, unit_of

_WORD = re.compile(  # commands and functions come first, so that only real words reach the group
    rf"\\(?:begin|end)\{{\w+\*?\}}(?:\{{[lcr]+\}})?|\\[a-zA-Z]+|\b(?:{FUNCTIONS})\b"
    r"|((?<![\w+*^{])[^\W\d_]{3,}(?![\w+*^}])"  # next to a digit or an operator, letters are a product
    r"|\b(?:is|or|to|of|it|so|no)\b|^[a-z]: |[\u3040-\ud7af])",
    re.I,
)
_MATHS = re.compile(rf"[\d\\=^<>≈]|^[-+*/$%]$|^(?:{FUNCTIONS})\b|^\(?[a-z][-+*/][a-z]\)?$|^[a-z]\(.*\)$")
_OPERATOR = re.compile(r"[-+*/=<>^]|\\[a-z]+")
_BOLD = re.compile(r"\*\*(?=\S)([^*]+)\*\*(?!\w)")
_ASIDE = re.compile(
    rf" \((?!\s*(?:or|maybe|perhaps|possibly)\b|{QUALIFIER.pattern})(?=[^()]*(?:[a-z]{{3}}|[=*+]))[^()]*\)"
)
_COPULA = r"is|are|was|were|be|equals|it's|that's"
_SETTING = re.compile(
    r"\b(?:in|after|for|over|per|every|each|within|during|on|at|by|from|with|the|all|these|those|his|her|their|first"
    r"|last|next|if|when|since|because|day|week|year|(?<!total )(?<!profit )of|to \w+|not)$",
    re.I,
)
_DENIAL = re.compile(
    r"(?:\bnot|n't|\bnever|\bcannot|\bthan|\bexcept|\bbetween|\bunder|\bbelow|\babove|\b(?:is|be) over|不是"
    rf"|\b(?:{OPERATION}|an? (?:third|quarter)|(?:all|anything) but|exceeds)|(?:^|\b(?:is|be) )at (?:least|most)"
    r"|\b(?:divisible|divided|multiplied) by|\bdivides|\bmod(?:ulo)?"
    r"|\b(?:coprime|prime|congruent|proportional|(?<!add )(?<!adds )(?<!sum )(?<!sums )(?<!round )(?<!rounds )up) to"
    r"|\b(?:power|product|multiple|factor|divisor|square|cube|root|opposite|logarithm|floor|ceiling|sine"
    r"|integral|permutation)s? of|\b(?:odd|even|composite|primes|squares|integers|reals|numbers|any)"
    r"(?: (?:integer|number|prime|from|with|where|[a-z]))*)(?: (?:be|equal|or|to|of|an?|about|have|exactly|get))*$",
    re.I,
)
_LEAD_IN = re.compile(rf"(?:\b(?:{_COPULA}|only|exactly|so|thus|therefore|hence|get|obtain|has|have)|:),?$", re.I)
_ALL = re.compile(
    rf"(?:^|\b(?:{_COPULA}|holds|true) )(?:for|when|if and only if"
    r"|(?:for )?(?:all|any|every)(?: (?:positive )?integers?| reals?| real numbers?)?)$",
    re.I,
)
_REFERENCE = re.compile(r"\b(?:step|case|part|equation|eq\.|lemma)$", re.I)
_DOUBT = re.compile(
    r"\?|\b(?:is|was) (?:not (?:the|correct|right)|wrong|incorrect)|\bisn't (?:the|correct|right)"
    r"|\d (?:or (?:more|less|fewer|so|higher|lower)\b\D*$|and a (?:half|third|quarter))",
    re.I,
)
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b|或")
_NEW_PHRASE = {"or", "and", "not", "to", "over", *SMALL_NUMBERS}
_OBLIGATION = re.compile(r"\b(?:needs?|needed|has|have|had|going|able|expects?|wants?|required) to \w+$", re.I)
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:\(([A-Ja-j])\),?|([A-Ja-j])(?:[).:]|$|(?<=[A-J])(?: ?,| -|(?= \())))(?: (.*))?"
)
_NO_ONE_CHOICE = re.compile(
    r"\b[A-J][).]|\b[A-J]$|^(?:or|and)\b|\b[A-J](?:,| -| and| or| are) |\b(?:or|maybe|perhaps) \(?[A-J]\b"
    r"| \([a-j]\) |(?:^|\bis )(?:wrong|incorrect|not correct)$"
)
_APPROVAL = re.compile(
    r" is (?:correct|right|(?:the|my) (?:(?:correct|right|best|final) )?(?:answer|choice|option|one))$"
)


class _Atom(NamedTuple):
    """A run of numbers and symbols in a sentence, with the words around it."""

    before: str  # the words since the previous atom
    text: str
    after: str = ""  # the words up to the next atom

    @property
    def value(self) -> str:
        """Returns the text with the following words that can be read as its unit and nouns."""
        return with_label(self.text, self.after)


def is_prose(text: str) -> bool:
    return any(_WORD.findall(text))


def stated_value(sentence: str) -> str | None:
    """Returns the number or expression that `sentence` gives, in plain notation, or None if it gives no single one.

    Alternatives are returned together, as in "1 or 2".
    """
    text = plain(sentence)
    if not is_prose(text) or read_quantity(text):
        return text
    if _DOUBT.search(text):
        return None
    atoms = _atoms(_ASIDE.sub("", text)) or _atoms(text) or _spelled(text)
    if _are_alternatives(atoms):
        links = [atom.before.lower() for atom in atoms[1:]]
        link = "to" if "to" in links else "or" if any(map(_ALTERNATIVE.search, links)) else "and"
        return f" {link} ".join(atom.value for atom in atoms)
    bold = [plain(part) for part in _BOLD.findall(sentence)]
    # Each rule, in order of priority, narrows the candidates unless it would leave none.
    for is_preferred in (
        lambda atom: any(re.search(rf"(?<!\S){re.escape(atom.text)}(?!\S)", part) for part in bold),
        lambda atom: re.search(r"\bround\w*(?: up| down| off)? to$", atom.before),
        lambda atom: not (re.search(r"\b(?:when|if|at)$", atom.before) and re.match(r"[a-z] ?=", atom.text)),
        lambda atom: "=" in atom.text,
        lambda atom: not _SETTING.search(atom.before),
        lambda atom: re.search(rf"(?:\b(?:{_COPULA}|total of)|:)$", atom.before),
        lambda atom: _OBLIGATION.search(atom.before),
    ):
        atoms = [atom for atom in atoms if is_preferred(atom)] or atoms
    atoms = atoms[-1:] if atoms and "=" in atoms[-1].text else atoms  # the last step of a calculation
    if len({atom.text for atom in atoms}) != 1:
        return None
    if _DENIAL.search(atoms[-1].before) and not atoms[-1].text.startswith("="):
        return None
    return None if QUALIFIER.match(atoms[-1].after.lstrip("(")) else atoms[-1].value


def without_lead_in(text: str) -> str:
    """Drops the words before the first piece of maths, if they only announce it, as "the roots are" does."""
    tokens = text.split()
    start = next((index for index in range(len(tokens)) if _is_maths(tokens, index)), 0)
    lead = " ".join(tokens[:start])
    is_announced = _ALL.search(lead) or (_LEAD_IN.search(lead) and not _DENIAL.search(lead))
    return " ".join(tokens[start:]) if is_announced and not _DOUBT.search(text) else text


def with_label(value: str, following: str) -> str:
    """Appends the words that say what `value` counts: "5" followed by "red cats in the yard" gives "5 red cats"."""
    phrase = []
    for word in re.split(r"[,.;:!(\n]", following)[0].split()[:5]:
        ends_phrase = word.lower() in FUNCTION_WORDS or word.lower() in _NEW_PHRASE
        if ends_phrase and word not in ("of", "the", "a", "an", "each", "every"):
            break
        phrase.append(word)
    result = value.rpartition("=")[2].strip()
    if not read_quantity(result):
        return " ".join([value, *phrase]) if phrase and is_prose(phrase[0]) else value
    while phrase and not read_quantity(" ".join([result, *phrase])):
        phrase.pop()
    return " ".join([value, *phrase])


def stated_words(sentence: str) -> list[str]:
    """Returns the sentence, followed by the shorter phrases that could be its answer."""
    text = plain(sentence)
    phrases = [text]
    if "?" in text or re.search(r"\b(?:or|either|maybe|perhaps)\b", text, re.I):
        return phrases
    text = re.sub(r"^(?:so|thus|therefore|hence),? |,? (?:because|since|which)\b.*", "", text, flags=re.I)
    if verdict := re.match(r"(yes|no|true|false)[,:!] (?!wait|.*\b(?:yes|no|true|false)$)", text, re.I):
        return [*phrases, verdict[1]]
    phrases += [text, plain(re.split(rf"\b(?:{_COPULA}) |: ", text, flags=re.I)[-1])]
    if approval := _APPROVAL.search(text):
        phrases.append(text[: approval.start()])
    bold = _BOLD.findall(sentence)
    if len(bold) == 1 and not re.search(r"\bnot\b|n't|, \*\*|\*\*,", sentence):
        phrases.append(plain(bold[0]))
    return phrases


def chosen_letter(phrase: str) -> str | None:
    """Returns the lower-case letter of "B", "(B)", "option B" or "B) Paris", or None if another choice follows."""
    match = _CHOICE.fullmatch(phrase)
    if not match or _NO_ONE_CHOICE.search(match[3] or ""):
        return None
    return (match[1] or match[2]).lower()


def _are_alternatives(atoms: list[_Atom]) -> bool:
    """Returns whether the sentence lists alternatives. Values before a separate, final calculation do not count."""
    links = [atom.before.lower() for atom in atoms[1:]]
    if links and "=" in atoms[-1].text and len(links[-1].split()) > 4:
        return False
    return any(map(_ALTERNATIVE.search, links)) or "and" in links or "to" in links


def _atoms(text: str) -> list[_Atom]:
    """Returns each run of numbers and symbols, with any unit or magnitude that follows it."""
    tokens = re.sub(r"([\u3040-\ud7af]+)", r" \1 ", text).split()
    atoms: list[_Atom] = []
    words: list[str] = []
    for index, token in enumerate(tokens):
        follows = bool(atoms) and not words
        if _is_maths(tokens, index) or (follows and _belongs_to_number(token)):
            if follows and not (atoms[-1].text.endswith(",") and _ends_clause(atoms[-1])):
                atoms[-1] = _Atom(atoms[-1].before, f"{atoms[-1].text} {token}")
            else:
                atoms.append(_Atom(" ".join(words), token))
            words = []
        else:
            words.append(token)
    ends = [atom.before for atom in atoms[1:]] + [" ".join(words)]
    trimmed = (
        _Atom(atom.before, _trim(atom.text), "" if atom.text[-1] in ",.;:!" else end)
        for atom, end in zip(atoms, ends, strict=False)
    )
    return [atom for atom in trimmed if _is_value(atom)]


def _is_value(atom: _Atom) -> bool:
    """Returns False for the number of a step or an equation, and for the rest of a sum that starts with a word."""
    is_reference = re.fullmatch(r"\(\d\d?\)", atom.text) or (_REFERENCE.search(atom.before) and atom.text.isdigit())
    is_fragment = atom.before and re.fullmatch(r"[+*/^] [^=]*", atom.text)
    return bool(re.search(r"\w", atom.text)) and not is_reference and not is_fragment


def _is_maths(tokens: list[str], index: int) -> bool:
    token = tokens[index]
    if re.fullmatch(r"\(?[a-zA-Z]!?[),]?", token):  # a variable, if an operator or two numbers stand beside it
        beside = tokens[max(index - 1, 0) : index] + tokens[index + 1 : index + 2]
        return any(map(_OPERATOR.fullmatch, beside)) or (token == "x" and all(map(_MATHS.search, beside)))
    if token.lower() in ("negative", "minus"):
        return bool(re.match(r"\$?\d", "".join(tokens[index + 1 : index + 2])))
    return bool(_MATHS.search(token)) and not re.search(r"\d-[a-z]{3}", token)  # "a 5-day week"


def _belongs_to_number(token: str) -> bool:
    word = token.rstrip(",.;")
    if word in ("k", "K", "M", "B") or unit_of(word):
        return True
    return bool(MODIFIER.fullmatch(word)) and word.lower() not in _NEW_PHRASE


def _ends_clause(atom: _Atom) -> bool:
    """Returns whether the atom's comma ends a clause, as in "after 3 days, 18 remain", and is not part of a list."""
    return bool(_SETTING.search(atom.before)) and is_prose(atom.text)


def _trim(text: str) -> str:
    text = text.rstrip(",.;:!")
    opened, closed = (sum(map(text.count, brackets)) for brackets in ("([", ")]"))
    if closed > opened:
        return text.removesuffix(")")
    return text.removeprefix("(") if opened > closed else text


def _spelled(text: str) -> list[_Atom]:
    atoms, end = [], 0
    for match in SPELLED.finditer(text):
        before = text[end : match.start()].strip()
        if match[0].lower() != "one" or re.search(rf"\b(?:{_COPULA}|has|only|or)$", before) or " or " in text:
            atoms.append(_Atom(before, match[0], text[match.end() :].lstrip()))
            end = match.end()
    return atoms
