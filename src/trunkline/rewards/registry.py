"""The built-in rewards by name, bound to a config's options."""

from collections.abc import Callable
from typing import Any

from trunkline.config.rewards import RewardOptions
from trunkline.errors import TrunklineError, suggest
from trunkline.rewards import correctness, judging, length, shape, trl

_COSINE_VALUES = [f"cosine_{end}_len_value_{kind}" for end in ("min", "max") for kind in ("correct", "wrong")]
# Each function, and the options that it takes as keywords.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], list[str]]] = {
    "accuracy": (correctness.accuracy, ["accuracy_timeout"]),
    "format": (shape.format, []),
    "cosine": (length.cosine, ["accuracy_timeout", "cosine_max_len", *_COSINE_VALUES]),
    "repetition": (length.repetition, ["repetition_n_grams", "repetition_max_penalty"]),
    "soft_overlong": (length.soft_overlong, ["soft_max_length", "soft_cache_length"]),
    "exact_match": (correctness.exact_match, []),
    "regex": (shape.regex, ["regex_pattern"]),
    "json_schema": (shape.json_schema, ["json_schema"]),
    "accuracy_reward": (trl.accuracy_reward, ["accuracy_timeout"]),
    "reasoning_accuracy_reward": (trl.reasoning_accuracy_reward, ["accuracy_timeout"]),
    "think_format_reward": (trl.think_format_reward, []),
}
NAMES = (*_FUNCTIONS, "judge")


def by_name(name: str, options: RewardOptions, max_completion_length: int) -> Callable[..., Any]:
    if name == "judge":
        return judging.Judge(**{option: getattr(options, option) for option in judging.OPTIONS})
    if name not in _FUNCTIONS:
        raise TrunklineError(
            f"There is no built-in reward {name!r}.{suggest(name, NAMES)} There are: {', '.join(NAMES)}."
        )
    function, wanted = _FUNCTIONS[name]
    bound = trl.named(name, function, **_settings(name, wanted, options, max_completion_length))
    if name in ("soft_overlong", "regex", "json_schema"):  # a call on nothing checks their options
        bound(completions=[], completion_ids=[])
    return bound


def _settings(name: str, wanted: list[str], options: RewardOptions, max_completion_length: int) -> dict[str, Any]:
    settings = {option: getattr(options, option) for option in wanted}
    for option, value in settings.items():
        if value is None and option in ("cosine_max_len", "soft_max_length"):
            settings[option] = max_completion_length
        elif value is None:
            raise TrunklineError(f"The reward {name!r} needs the option {option}, which is not set.")
    return settings
