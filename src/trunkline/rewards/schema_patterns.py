"""Validates against a JSON Schema with a time limit on its patterns. jsonschema uses `re`, which has none."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import regex
from jsonschema import ValidationError, validators
from referencing import Registry
from referencing.jsonschema import DRAFT202012


class TimedValidator:
    """Validates against the schema `text`, in the dialect of the validator class `kind`."""

    def __init__(self, text: str, kind: Any, seconds: float) -> None:
        self._text, self._kind = text, kind
        self._search = partial(regex.search, timeout=seconds)
        self._timed = validators.extend(kind, {"pattern": self._pattern})

    def __call__(self, value: Any) -> bool:
        """Returns whether `value` is valid. Raises `TimeoutError` if a pattern search exceeds the time limit."""
        schema = json.loads(self._text)
        keys = sorted(set(_keys_in(value)))
        for part in list(_subschemas(DRAFT202012.detect(schema).create_resource(schema))):
            if validators.validator_for(part, self._kind) is self._kind:
                part.pop("$schema", None)  # jsonschema would switch back to its own validator class on seeing this key
            if "patternProperties" in part:
                part["patternProperties"] = _MatchedKeys(part["patternProperties"], keys, self._search)
        registry: Registry[Any] = Registry()  # empty, so that no $ref is ever fetched
        return self._timed(schema, registry=registry, format_checker=self._kind.FORMAT_CHECKER).is_valid(value)

    def _pattern(self, validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(instance, str) and not self._search(pattern, instance):
            yield ValidationError("The text does not match the pattern.")


class _MatchedKeys(dict[str, Any]):
    """A `patternProperties` in which each pattern is replaced by a literal list of the keys that it matches.

    Three schema keywords read these patterns, and a literal list cannot backtrack in any of them.
    """

    def __init__(self, patterns: dict[str, Any], keys: list[str], search: Callable[[str, str], Any]) -> None:
        self._patterns = patterns
        for number, (pattern, schema) in enumerate(patterns.items()):
            matched = [re.escape(key) for key in keys if search(pattern, key)]
            self[rf"\A(?:{'|'.join(matched) if matched else '(?!)'})\Z(?#{number})"] = schema

    def __missing__(self, pattern: str) -> Any:
        """Looks up an original pattern, since a $ref may contain it in its path."""
        return self._patterns[pattern]


def _subschemas(resource: Any) -> Iterator[dict[str, Any]]:
    """Yields a schema and all its subschemas, but not look-alikes such as `properties` or the value of a `const`."""
    if isinstance(resource.contents, dict):
        yield resource.contents
    for part in resource.subresources():
        yield from _subschemas(part)


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys_in(item)
