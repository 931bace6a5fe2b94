"""The built-in reward functions.

Pass one in a trainer's `reward_funcs`, by name or as the function itself, and it takes its options from the config.
Called directly, it takes the same options as keywords, and ignores keywords that it does not know.

Each function takes a list of completions and returns one score for each. A completion is a string, or a list of chat
messages of which the last assistant message is scored. That message's `reasoning_content` is read as a leading
`<think>` block. A score of None means that the reward does not apply to the row, and NaN means that scoring failed.
"""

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
