"""Rewards that check the format of a completion: its tags, a regular expression or a JSON Schema."""

import functools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trunkline.errors import TrunklineError, first_line
from trunkline.rewards.replies import Reply, tagged_answers, text_after_thinking, unfenced, whole_text

PATTERN_SECONDS = 1.0


def format(completions: Sequence[Reply], **kwargs: Any) -> list[float]:
    """Scores 1 for a `<think>` block followed by an `<answer>` block, and 0 otherwise.

    Whitespace may separate the two blocks, but nothing may come before or after them, not even a newline. Only the
    completion is checked, so use `regex` if the chat template writes the opening `<think>` into the prompt.

    Args:
        completions: The completions, as strings or lists of chat messages.
    """

    def score(text: str) -> float:
        is_framed = text.startswith("<think>") and text.endswith("</answer>")
        return float(is_framed and re.search(r"</think>\s*<answer>", text) is not None)

    return [score(whole_text(completion)) for completion in completions]


def regex(completions: Sequence[Reply], *, regex_pattern: str, **kwargs: Any) -> list[float]:
    r"""Scores 1 if `regex_pattern` occurs anywhere in the completion, thinking included, and 0 otherwise.

    A search that takes more than a second scores NaN.

    Args:
        completions: The completions, as strings or lists of chat messages.
        regex_pattern: The regular expression. Anchor it with `\A` and `\Z` to match the whole completion.
    """
    pattern = _compiled(regex_pattern)

    def score(text: str) -> float:
        try:
            return float(pattern.search(text, timeout=PATTERN_SECONDS) is not None)
        except TimeoutError:
            return math.nan

    return [score(whole_text(completion)) for completion in completions]


def json_schema(completions: Sequence[Reply], *, json_schema: Mapping[str, Any] | str, **kwargs: Any) -> list[float]:
    """Scores 1 if the text after the thinking is one JSON value that satisfies the schema, and 0 otherwise.

    The value may be bare, in a code fence or in `<answer>` tags. `format` keywords are checked. A repeated key or a
    number that is not finite scores 0. The score is NaN if validation cannot finish, as when one of the schema's
    patterns takes more than a second.

    Args:
        completions: The completions, as strings or lists of chat messages.
        json_schema: The schema, as a mapping or as JSON text. Every `$ref` must point inside the schema.
    """
    is_valid = _validator(json_schema if isinstance(json_schema, str) else json.dumps(json_schema))

    def score(text: str) -> float:
        blocks = tagged_answers(text)
        if len(blocks) == 1:
            text = blocks[0]
        try:
            value = json.loads(unfenced(text), parse_constant=_finite, parse_float=_finite, object_pairs_hook=_unique)
        except (ValueError, RecursionError):
            return 0.0
        try:
            return float(is_valid(value))
        except (RecursionError, OverflowError, TimeoutError):
            return math.nan

    return [score(text_after_thinking(completion)) for completion in completions]


def _compiled(pattern: str) -> Any:
    import regex as engine  # unlike re, it takes a time limit

    try:
        return engine.compile(pattern)
    except (engine.error, TypeError) as error:
        raise TrunklineError(f"regex_pattern={pattern!r:.200} is not a regular expression: {error}.") from error


@functools.lru_cache(maxsize=16)
def _validator(text: str) -> Callable[[Any], bool]:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    from trunkline.rewards.schema_patterns import TimedValidator

    registry: Registry[Any] = Registry()  # empty, so that no $ref is ever fetched
    try:
        schema = json.loads(text)
        kind = validators.validator_for(schema, default=Draft202012Validator)
        kind.check_schema(schema)
        root = DRAFT202012.detect(schema).create_resource(schema)
        _follow_references(root, registry.resolver_with_root(root))
    except Unresolvable as error:
        raise TrunklineError(
            f"json_schema refers to {error.ref!r}, which it does not contain. Add it to $defs."
        ) from error
    except (ValueError, TypeError, SchemaError) as error:
        raise TrunklineError(f"json_schema is not a JSON Schema: {first_line(error)}.") from error
    return TimedValidator(text, kind, PATTERN_SECONDS)


def _follow_references(resource: Any, resolver: Any) -> None:
    """Resolves every $ref, so that a broken one is reported now and not when a completion first reaches it."""
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        resolver.lookup(resource.contents["$ref"])
    for part in resource.subresources():
        _follow_references(part, resolver.in_subresource(part))


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return members
