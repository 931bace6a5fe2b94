"""The worker process that runs sympy. It answers each line of JSON with a line of JSON, until its input closes.

A model's text is passed only to the LaTeX parser, because math-verify's parser for plain expressions calls `eval`.
"""

import contextlib
import faulthandler
import functools
import json
import random
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

MAX_BYTES = 4 << 30
GRACE_SECONDS = 2.0
DIGITS = 12  # a decimal must agree to this many digits to count as an exact value
POINTS = 8  # the number of points at which two expressions must agree
# The points for expressions that have steps or corners, such as a floor or |x|.
STEPPED_POINTS = (*range(1, 25), 63, 64, 100, 101, 719, 1024, 2310, 5041)
MAX_CONSTANT = 10_000  # larger constants add no test points, since a factorial there takes too long

# The grammar misreads these: it drops a prime, takes gcd(a, b) for 1, n!! for (n!)! and the fractional part {x} for x,
# adds "40 2" up, and multiplies vectors as numbers.
_MISREAD = re.compile(r"'|!!|gcd|lcm|\\Gamma|\^\{?[TH]|(?<![\^_\d])\d+ +\d|\\\{|\\vec.*\\(?:times|cdot)")
# Square brackets around a lone fraction are the older way to write its floor.
_OLD_FLOOR = re.compile(
    r"(?<!sqrt)\[ ?((?=[^\]]*\b\d*[a-z]\b)\\frac(?:\{(?:[^{}]|\{[^{}]*\})*\}){2}|[a-z]/\d+) ?\](?!\^)"
)
_FUNCTION = r"\\(?:sin|cos|tan|cot|sec|csc|ln|log)(?![a-z])"
# The grammar takes all of "x \cdot y" for the argument of "\sin x \cdot y".
_SHORT_ARGUMENT = re.compile(
    rf"({_FUNCTION}(?:\^\d)?) ?(\d*(?:[a-z]|\\[a-z]+\b)|\d+)(?= ?(?:\\cdot|\\times|{_FUNCTION}))"
)
# The grammar also adds a whole number to any fraction or whole number that follows, so 2(3) would be 5.
_ADJACENT = re.compile(
    r"(\\(?:begin|operatorname)\{\w+\}|\\[a-z]+ ?(?:[_^] ?(?:\{(?:[^{}]|\{[^{}]*\})*\}|\w))+)"  # these take an argument
    r"|([\d)}!]) ?(?=\(|\\(?:frac|binom|sqrt|log|ln|lfloor|lceil))|([)}]) ?(?=\d)"
)
_MIXED_NUMBER = re.compile(r"(?<![\w^_.])(\d+) ?(\\frac ?(?:\{\d+\}|\d) ?(?:\{\d+\}|\d))")


@functools.lru_cache(maxsize=1024)
def equal(gold: str, answer: str) -> bool:
    """Returns whether two expressions have the same value. With variables, they must agree at fixed, exact points."""
    expected, given = _parse_whole(gold), _parse_whole(answer)
    if expected.is_Matrix or given.is_Matrix:
        pairs = list(zip(expected, given, strict=True)) if expected.shape == given.shape else []
    else:
        pairs = [(expected, given)]
    is_rounded = bool(re.search(rf"\.\d{{{DIGITS}}}", gold + " " + answer))
    return bool(pairs) and all(a == b or _agree(a, b, is_rounded) for a, b in pairs)


def proportion(gold: str, answer: str) -> int:
    """Returns the sign of `gold` divided by `answer` if that ratio is a constant, and 0 otherwise."""
    expected, given = _parse_whole(gold), _parse_whole(answer)
    ratios = [a / b for a, b in _values(expected, given) if not _is_zero(b)]
    is_constant = expected.free_symbols and len(ratios) > 2 and all(_is_zero(ratio - ratios[0]) for ratio in ratios)
    return _sign(ratios[0]) if is_constant else 0


def order(one: str, other: str) -> int | None:
    """Returns the sign of `one - other`, or None unless both are real numbers. They may be infinite."""
    a, b = _parse_whole(one), _parse_whole(other)
    if not all(side.is_number and side.evalf().is_extended_real for side in (a, b)):
        return None
    return 0 if a == b else _sign(a - b)


@functools.lru_cache(maxsize=1024)
def _parse_whole(text: str) -> Any:
    """Parses all of `text` as one expression. `math_verify.parse` would settle for any part that it can read."""
    import sympy
    from latex2sympy2_extended import NormalizationConfig, latex2sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig
    from sympy.core.function import AppliedUndef

    tidy = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
    cased = ConversionConfig(lowercase_symbols=False)
    parsed = latex2sympy(_unambiguous(text), normalization_config=tidy, conversion_config=cased)
    if isinstance(parsed, sympy.FiniteSet) and len(parsed) == 1:  # the grammar reads enclosing braces as a set
        (parsed,) = parsed
    if not (parsed.is_Matrix or isinstance(parsed, sympy.Expr)):
        raise ValueError(text)

    def applied(call: Any) -> Any:
        """Replaces a call such as f(x) with a function that has no simple identities, and a(x) with a product."""
        name = sympy.Symbol(call.name.lstrip("\\"))
        if len(call.args) == 1 and re.fullmatch(r"[a-ei-z]|pi", name.name):
            return (sympy.pi if name.name == "pi" else name) * call.args[0]
        return 1 / (name**2 + sum((argument + place) ** 3 / place for place, argument in enumerate(call.args, 2)))

    parsed = parsed.replace(lambda part: isinstance(part, AppliedUndef), applied)
    parsed = parsed.doit().subs(sympy.Symbol("i"), sympy.I)
    if parsed.has(sympy.zoo, sympy.nan):
        raise ValueError(text)
    return sympy.real_root(parsed) if r"\sqrt[" in text else parsed


def _unambiguous(text: str) -> str:
    """Rewrites notation that the grammar would misread. Raises ValueError where that is not possible."""
    text = re.sub(r"(\\m(?:ax|in)) ?\\\{(.*?)\\\}", r"\1(\2)", _OLD_FLOOR.sub(r"\\lfloor \1\\rfloor ", text))
    if _MISREAD.search(text):
        raise ValueError(text)
    text = re.sub(r"(\\frac\{(?:[^{}]|\{[^{}]*\})*\}) ?(\w)", r"\1{\2}", text)
    text = _MIXED_NUMBER.sub(r"(\1+\2)", text)
    text = _SHORT_ARGUMENT.sub(r"{\1(\2)}", re.sub(r"\+ ?C$", "+c", text))
    text = _ADJACENT.sub(lambda m: m[1] or rf"{m[2] or m[3]}\cdot ", text)
    text = re.sub(r"(\d*)\.(\d+)", lambda m: rf"{{\frac{{{int(m[1] + m[2])}}}{{{10 ** len(m[2])}}}}}", text)
    if re.search(r"\\int|\\frac\{d[a-z]?\}\{d ?[a-z]\}", text):
        return text
    # Braces stop the grammar from reading the letter d as a differential.
    return re.sub(r"(\\[a-zA-Z]+|\{[a-z]+matrix\})|d(?![_a-z]*\}?_)", lambda m: m[1] or "{d}", text)


def _agree(expected: Any, given: Any, is_rounded: bool) -> bool:
    import sympy

    slack = sympy.Rational(1, 10**DIGITS)
    is_complex = expected.has(sympy.I) or given.has(sympy.I)
    real_points, elsewhere = 0, []
    for a, b in _values(expected, given):
        agrees = _is_zero(a - b) or (is_rounded and abs(a - b) <= slack * abs(a))
        if not (is_complex or a.evalf(chop=True).is_real or b.evalf(chop=True).is_real):
            elsewhere.append(agrees)  # outside the real domain, they may differ only by a branch cut
        elif agrees:
            real_points += 1
        else:
            return False
    return real_points > 2 or (bool(real_points or elsewhere) and all(elsewhere))


def _values(expected: Any, given: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the exact values of both expressions, at each test point where both are finite."""
    for point in _points(expected, given):
        values = expected.xreplace(point).doit(), given.xreplace(point).doit()
        if all(value.is_Rational or value.evalf().is_finite for value in values):
            yield values


def _points(*expressions: Any) -> Iterator[dict[Any, Any]]:
    """Yields the test points, which are the same on every call.

    Variables are integers where that matters, as in a factorial or (-1)^n. With a floor, a ceiling or a modulus, x, y,
    z and t still take fractional values.
    """
    import sympy

    symbols = sorted({symbol for expression in expressions for symbol in expression.free_symbols}, key=str)
    parts = [part for expression in expressions for part in sympy.preorder_traversal(expression)]
    rounds = any(isinstance(part, sympy.floor | sympy.ceiling | sympy.Mod) for part in parts)
    counts = rounds or any(
        isinstance(part, sympy.factorial | sympy.binomial | sympy.Sum | sympy.Product)
        or (part.is_Pow and part.base.is_negative and part.exp.free_symbols)
        for part in parts
    )
    has_steps = rounds or any(isinstance(part, sympy.Abs | sympy.Max | sympy.Min) for part in parts)
    sizes = list(STEPPED_POINTS if has_steps else range(2, 2 + POINTS))
    has_root = any(part.is_Pow and part.exp.is_integer is False for part in parts)
    if has_steps or has_root or any(isinstance(part, sympy.binomial) for part in parts):
        # |x - 900| and binomial(n, 900) take another form beyond their constant.
        constants = {max(abs(part.p), part.q) for part in parts if part.is_Rational}
        sizes += [size + step for size in sorted(constants) if 8 < size <= MAX_CONSTANT for step in (1, 2, 3, size)]
    generator = random.Random(0)
    for index in range(len(sizes) if symbols else 1):
        point = {}
        for place, symbol in enumerate(symbols):
            size = generator.choice(sizes) if place else sizes[index]
            if counts and (symbol.name not in "xyzt" or not rounds):
                point[symbol] = sympy.Integer(size)
            else:  # below 1 at every other point, and negative for one variable at a time
                value = sympy.Rational(97 * size + generator.randrange(1, 97), 97 if index % 2 else 1009)
                point[symbol] = -value if index % 3 == 2 and index // 3 % len(symbols) == place else value
        yield point


def _is_zero(number: Any) -> bool:
    """Returns whether `number` is zero.

    A true zero evaluates to rounding noise, which changes with the precision. Any other number stays the same.
    """
    if number.is_Rational:
        return bool(number == 0)
    rough, fine = number.evalf(30, maxn=300), number.evalf(60, maxn=600)
    return bool(fine == 0 or abs(rough - fine) > abs(fine) / 10**6)


def _sign(number: Any) -> int:
    if number.is_finite and _is_zero(number):
        return 0
    return 1 if number.evalf(30, maxn=300) > 0 else -1


_TASKS: dict[str, Callable[[str, str], Any]] = {"equal": equal, "proportion": proportion, "order": order}


def _reply(task: str, gold: str, answer: str) -> Any:
    if task == "trl":
        return as_trl(gold, answer)
    try:
        return _TASKS[task](gold, answer)
    except MemoryError:
        raise
    except Exception:  # the parser and sympy raise many kinds of exception on text that is not maths
        return None if task == "order" else False


def as_trl(gold: str, answer: str) -> tuple[bool | None, str, str]:
    """Returns math-verify's verdict with TRL's settings, and how the gold and the answer were parsed."""
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse, verify

    if not (expected := parse(gold, parsing_timeout=None)):
        return None, "[unparseable]", "[skipped]"
    anchored = LatexExtractionConfig(
        try_extract_without_anchor=False, boxed_match_priority=0, normalization_config=NormalizationConfig(units=True)
    )
    given = parse(answer, [anchored], extraction_mode="first_match", parsing_timeout=None)
    return bool(verify(expected, given, timeout_seconds=None)), str(expected), str(given or "[unparseable]")


def _warm_up() -> str | None:
    """Limits this process's memory, and loads the grammar and sympy. Returns an error message, or None."""
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    try:
        import math_verify  # noqa: F401

        _parse_whole(r"\frac{x}{2}")
        return None if equal("(x+1)^2", "x^2+2x+1") else "it fails a known identity"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # a library's output must not be taken for a reply
    print(json.dumps(_warm_up()), file=replies, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        # Ends a busy worker whose parent is gone. This timer needs no GIL, which a huge power never releases.
        faulthandler.dump_traceback_later(request["seconds"] + GRACE_SECONDS, exit=True)
        reply = _reply(request["task"], request["gold"], request["answer"])
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
