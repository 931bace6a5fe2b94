"""The built-in rewards. Each takes completions as strings or chat messages, and returns one score for each."""

from trunkline.rewards.correctness import accuracy, exact_match
from trunkline.rewards.judging import Judge
from trunkline.rewards.length import cosine, repetition, soft_overlong
from trunkline.rewards.shape import format, json_schema, regex
from trunkline.rewards.trl import (
    accuracy_reward,
    get_cosine_scaled_reward,
    get_repetition_penalty_reward,
    get_soft_overlong_punishment,
    reasoning_accuracy_reward,
    think_format_reward,
)

__all__ = [
    "Judge",
    "accuracy",
    "accuracy_reward",
    "cosine",
    "exact_match",
    "format",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "json_schema",
    "reasoning_accuracy_reward",
    "regex",
    "repetition",
    "soft_overlong",
    "think_format_reward",
]
