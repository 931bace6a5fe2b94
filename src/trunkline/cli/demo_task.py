"""The demo's task: turn a generated sentence about a person into a JSON object."""

import json
import random
import re
from contextlib import suppress
from itertools import product
from typing import Any

NAMES = "Alice Anna Ben David Emma Grace Jack John Karen Laura Leo Maria Peter Sam Sarah Victor"
CITIES = "Berlin Boston Chicago Denver London Madrid Moscow Oxford Paris Rome Tokyo Toronto"
SENTENCES = (
    "{name} is {age} years old and lives in {city}.",
    "{name}, who lives in {city}, is {age}.",
    "At {age}, {name} has made a home in {city}.",
)
REQUEST = 'Reply with only a JSON object with the keys "name", "age" and "city".\n\n'


def people(train: int, held_out: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Two sets of rows with no person in common, the same on every call."""
    generator = random.Random(0)
    rows = []
    for name, age, city in generator.sample(
        list(product(NAMES.split(), range(18, 80), CITIES.split())), train + held_out
    ):
        person = {"name": name, "age": age, "city": city}
        sentence = generator.choice(SENTENCES).format(**person)
        rows.append({"prompt": [{"role": "user", "content": REQUEST + sentence}], "person": person})
    return rows[held_out:], rows[:held_out]


def is_exact(reply: str, person: dict[str, Any]) -> bool:
    """Whether the whole reply parses to the person."""
    return _parse(reply) == person


def json_reward(completions: list[list[dict[str, str]]], person: list[dict[str, Any]]) -> list[float]:
    """1 for an exact reply. An object among other text, or with some fields right, earns up to half."""
    return [_credit(chat[-1]["content"], wanted) for chat, wanted in zip(completions, person, strict=True)]


def _credit(reply: str, person: dict[str, Any]) -> float:
    if is_exact(reply, person):
        return 1.0
    braces = re.search(r"\{[^{}]*\}", reply)
    found = _parse(braces[0]) if braces else None
    if not isinstance(found, dict):
        return 0.0
    return 0.1 + 0.1 * sum(found.get(key) == value for key, value in person.items()) + 0.1 * (_parse(reply) == found)


def _parse(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None
