"""Strips an answer's formatting (Markdown, LaTeX spacing, Unicode variants), and converts plain maths to LaTeX."""

import functools
import itertools
import re
import string
import unicodedata

MAX_NESTING = 20  # brackets that are nested more deeply are not parsed
FUNCTIONS = "sqrt|pi|sin|cos|tan|cot|sec|csc|arcsin|arccos|arctan|sinh|cosh|tanh|log|ln|exp|infty"

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "—": " , ", "⁄": "/", "’": "'", "“": '"', "”": '"', "\u200b": "", "º": "°"}
    | {"×": r"\times ", "·": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne "}
    | {"π": r"\pi ", "∞": r"\infty ", "∪": r"\cup ", "∅": r"\emptyset ", "∩": r"\cap ", "∈": r"\in "}
    | {"∓": r"\mp ", "⩽": r"\le ", "⩾": r"\ge ", "∀": r"\forall ", "、": ", ", "⟨": r"\langle ", "⟩": r"\rangle "}
    | {"⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ", "⋅": r"\cdot "}
    | {letter: rf"\mathbb{{{name}}}" for letter, name in zip("ℕℤℚℝℂ", "NZQRC", strict=True)}
)
_BRACKET = re.compile(r"(?P<opens>\\begin\{\w+\*?\}|\\langle|\\?\{|[(\[])|\\end\{\w+\*?\}|\\rangle|\\?\}|[)\]]")
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed)\s*\{([^{}]*)\}"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:\{,\} ?|, ?\\! ?|\\, ?)(?=\d{3}(?!\d))", ","),
        (r"\\(?:left|right)\.|\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])|\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|(?<=[\w}{])~", " "),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\\(le|ge|ne)q(?:slant)?(?![a-z])", r"\\\1"),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r" != |\\not ?=", r" \\ne "),
        (r"\\lt(?![a-z])", "<"),
        (r"\\gt(?![a-z])", ">"),
        (r" ?\\[pb]?mod(?![a-z]) ?(?:\{([^{}]*)\}|(\w+))", r" mod \1\2"),
        (r"\\equiv(?!.*mod)", "="),
        (r"\\varnothing", r"\\emptyset"),
        (r"\\mathbb ([A-Z])", r"\\mathbb{\1}"),
        (r"\\(?:lor|vee)(?![a-z])|(?<=[\w)\]}]) ?或(?:者)?", " or "),
        (r"\\(?:land|wedge)(?![a-z])", " and "),
        (r"(?:(?<=[\d}])|(?<=\\pi)) *\\(?:text|mathrm) ?\{ *m *\}", " meter"),  # a bare m might be a variable
        (r"\^\s*(?:\\circ|\{\\circ\})|\\degree", "°"),
        (r"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\d)?) ?(\()?([\d.]+)°(?(2)\))", r"\1(\\frac{\3\\pi}{180})"),
        (r", ?(?:\.\.\.|\\[lc]?dots)", r", \\ldots"),
        (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
        (r"(?<![A-Za-z])C ?_(\w|\{[^{}]+\})\^(\w|\{[^{}]+\})", r"\\binom{\1}{\2}"),
        (r"\\approx", "≈"),
        (r"(?:(?<=[\d})])|(?<=\\pi))(?=\\(?:text|mbox|mathrm))", " "),
        (r"\\text ?\{(or|and|if|for)\}", r" \1 "),
        (_TEXT, r"\1"),
        (_TEXT, r"\1"),  # again, for one inside another
        (r"(?<=\d)\^\{? ?(st|nd|rd|th)\b\}?", r"\1"),
        (r" ?\( ?mod ([^()]*)\)", r" mod \1"),
        (r"\\%", "%"),
        (r"(?<!\\)\\[()\[\]]|\$\$|`", ""),
        # A pair of dollar signs is maths unless the second opens a price, as in "$5 and $6".
        (r"(?<!\\)\$((?:\\\$|[^$])+?)(?<!\\)\$(?!\d)", r"\1"),
        (r"\\\$", "$"),
        (r"(?<=[\w)])\*\*(?=-?[\w(])|(?<=[\w)]) \*\* (?=[\w(])", "^"),
        (r"\*\*|__|^\*(?=\S)(?=.*\*\.?$)|\*(?=\.?$)", ""),
        (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"√", "sqrt"),
    ]
]


@functools.lru_cache(maxsize=256)
def plain(text: str) -> str:
    """Returns `text` in *plain notation*: on one line, without formatting or closing punctuation."""
    if not text.isascii():
        text = re.sub(r"[⁻⁰¹²³⁴-⁹]+", lambda match: f"^{{{match[0]}}}", text)
        text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text.translate(_SYMBOLS))
        text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    text = " ".join(text.split())
    if _is_all_maths(text):
        text = re.sub(r"(?<!\\)\$", "", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = re.sub(r"(?<=[\d}] )[a-z]{3,}\b", _as_product, text)
    text = " ".join(text.split()).rstrip(".,;。✅✔✓\ufe0f ")
    text = re.sub(r"(?<=[^\W\d]{2})!+$", "", text)  # after a digit or one letter, it may be a factorial
    return text[1:-1].rstrip(".") if re.fullmatch(r"\"[^\"]*\"|'[^']*'", text) else text


def _as_product(word: re.Match[str]) -> str:
    """Rewrites a run of alphabetically adjacent letters, as in "2 abc", as a product of variables."""
    is_product = "".join(sorted(word[0])) in string.ascii_lowercase and word[0] not in ("fed", "rust", "ruts")
    return r"\cdot ".join(word[0]) if is_product else word[0]


def _is_all_maths(text: str) -> bool:
    """Returns whether `text` starts and ends with paired dollar signs, as "$1$,$2$" does, so that none is a price."""
    return text.startswith("$") and text.rstrip(".").endswith("$") and (text.count("$") - text.count("\\$")) % 2 == 0


def as_latex(text: str) -> str:
    """Converts plain notation, such as "sqrt(2)" and Greek letters, to LaTeX."""
    text = re.sub("[α-ω]", lambda match: f"\\{unicodedata.name(match[0]).split()[-1].lower()} ", text)
    text = text.replace(r"\lamda", r"\lambda")  # Unicode's spelling
    text = re.sub(rf"(?<![\\a-zA-Z])({FUNCTIONS})(?![a-zA-Z])", r"\\\1", text)
    text = re.sub(r"\\sqrt\s*\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}", text)
    text = re.sub(r"\^\(([^()]*)\)|\^(-\d+)", lambda match: f"^{{{match[1] or match[2]}}}", text)
    text = text.replace("$", "").replace("°", "")
    return re.sub(r"(?<!\\)%", r"\\%", text)


def braced(text: str, start: int) -> str | None:
    """Returns the text from `start`, just after an opening brace, to the matching brace, or None if there is none."""
    depth = 1
    for match in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return text[start : match.start()]
    return None


@functools.lru_cache(maxsize=4096)
def masked(text: str) -> str:
    """Replaces everything inside brackets or a LaTeX environment with NUL characters, keeping the length."""
    pieces, start, depth = [], 0, 0
    for match in _BRACKET.finditer(text):
        if match["opens"]:
            depth += 1
            if depth == 1:
                pieces.append(text[start : match.end()])
                start = match.end()
        elif depth:
            depth -= 1
            if not depth:
                pieces.append("\0" * (match.start() - start))
                start = match.start()
    return "".join(pieces) + ("\0" * (len(text) - start) if depth else text[start:])


def nesting(text: str) -> int:
    """Returns the greatest depth of brackets in `text`."""
    return max(itertools.accumulate((1 if match["opens"] else -1 for match in _BRACKET.finditer(text)), initial=0))


def enclosed(text: str) -> tuple[str, str] | None:
    """Returns the two brackets that enclose all of `text`, such as "[)", and their content. None if there are none."""
    match = re.fullmatch(r"(\\langle|\\?\{|[(\[])(\0*)(\\rangle|\\?\}|[)\]])", masked(text))
    if not match:
        return None
    brackets = "<>" if match[1] == r"\langle" else match[1][-1] + match[3][-1]
    return brackets, text[match.start(2) : match.end(2)].strip()


def split(text: str, separator: str, limit: int | None = None) -> list[str]:
    """Splits `text` at the matches of `separator` that are outside all brackets, and drops empty pieces."""
    cuts = [end for match in list(re.finditer(separator, masked(text)))[:limit] for end in match.span()]
    pieces = (text[start:end] for start, end in zip([0, *cuts[1::2]], [*cuts[::2], len(text)], strict=True))
    return [piece.strip(" ,") for piece in pieces if piece.strip(" ,")]


def listed(text: str, in_brackets: bool = False) -> list[str]:
    """Splits a list such as "1, 2 or 3" into its members.

    The comma of "1,000" separates members only in a list that has no spaces after its commas.
    """
    comma = r",(?!\d{3}(?!\d))|(?<!\d),"
    mask = masked(text)
    is_tight = re.search(rf"(?:{comma})(?! )", mask) or (in_brackets and ", " not in mask)
    return split(text, rf"{',' if is_tight else comma}|;|\b(?:or|and)\b")
