"""The built-in rewards. Each takes completions as strings or chat messages, and returns one score for each."""

from trunkline.rewards.correctness import accuracy, exact_match
from trunkline.rewards.length import cosine, repetition, soft_overlong
from trunkline.rewards.shape import format, json_schema, regex

__all__ = ["accuracy", "cosine", "exact_match", "format", "json_schema", "regex", "repetition", "soft_overlong"]
