"""The process that runs math-verify: one JSON request a line in, one JSON reply a line out, until its input closes.

A model's text reaches only the LaTeX grammar. math-verify's other reader, for plain expressions, ends in `eval`.
"""

import contextlib
import faulthandler
import functools
import json
import sys
from typing import Any

MAX_BYTES = 4 << 30
GRACE_SECONDS = 2.0
DIGITS = 12  # a decimal must agree this far to stand for an exact value


@functools.lru_cache(maxsize=1024)
def equal(gold: str, answer: str) -> bool:
    from math_verify import verify

    try:
        expected, given = _parse_whole(gold), _parse_whole(answer)
        same = verify(expected, given, DIGITS, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True)
        return bool(same) and not _differ_in_scale(expected, given)
    except MemoryError:
        raise
    except Exception:  # how the parser and sympy reject what is not maths
        return False


def _parse_whole(text: str) -> Any:
    """Unlike `math_verify.parse`, this does not search for some part of the text that it can read."""
    from latex2sympy2_extended import NormalizationConfig, latex2sympy
    from math_verify.grader import should_treat_as_complex

    tidy = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
    return latex2sympy(text, is_real=not should_treat_as_complex(text), normalization_config=tidy)


def _differ_in_scale(expected: Any, given: Any) -> bool:
    """math-verify rounds to a fixed place, at which any two tiny numbers are equal."""
    if not all(getattr(side, "is_number", False) and side.is_finite for side in (expected, given)):
        return False
    a, b = expected.doit().evalf(30), given.doit().evalf(30)
    return bool(abs(a - b) > abs(a) * 10**-DIGITS)


def as_trl(gold: str, answer: str) -> tuple[bool | None, str, str]:
    """The verdict under TRL's settings, and how each side was read."""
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
    """Loads the grammar and sympy's lazy parts. Returns what went wrong, if anything."""
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    try:
        _parse_whole(r"\frac{x}{2}")
        return None if equal("(x+1)^2", "x^2+2x+1") else "it fails a known identity"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # what a library prints is no reply
    print(json.dumps(_warm_up()), file=replies, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        # Ends a busy worker whose parent is gone. This timer needs no GIL, which a huge power never releases.
        faulthandler.dump_traceback_later(request["seconds"] + GRACE_SECONDS, exit=True)
        task = equal if request["task"] == "equal" else as_trl
        reply = task(request["gold"], request["answer"])
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
