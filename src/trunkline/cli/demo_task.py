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
    """Returns training rows and held-out rows that have no person in common. Every call returns the same rows."""
    generator = random.Random(0)
    everyone = list(product(NAMES.split(), range(18, 80), CITIES.split()))
    rows = []
    for name, age, city in generator.sample(everyone, train + held_out):
        person = {"name": name, "age": age, "city": city}
        sentence = generator.choice(SENTENCES).format(**person)
        rows.append({"prompt": [{"role": "user", "content": REQUEST + sentence}], "person": person})
    return rows[held_out:], rows[:held_out]


def is_exact(reply: str, person: dict[str, Any]) -> bool:
    """Tells whether the whole reply is the JSON object of `person`."""
    return _parse(reply) == person


def json_reward(completions: list[list[dict[str, str]]], person: list[dict[str, Any]]) -> list[float]:
    """Scores 1 for an exact reply, and up to 0.5 for an object among other text or with only some fields right."""
    return [_credit(chat[-1]["content"], wanted) for chat, wanted in zip(completions, person, strict=True)]


def _credit(reply: str, person: dict[str, Any]) -> float:
    if is_exact(reply, person):
        return 1.0
    braces = re.search(r"\{[^{}]*\}", reply)
    found = _parse(braces[0]) if braces else None
    if not isinstance(found, dict):
        return 0.0
    right_fields = sum(found.get(key) == value for key, value in person.items())
    no_other_text = _parse(reply) == found
    return 0.1 + 0.1 * right_fields + (0.1 if no_other_text else 0.0)


def _parse(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None
