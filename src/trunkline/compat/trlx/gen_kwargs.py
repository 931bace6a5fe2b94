"""trlX's `gen_kwargs`, which are those of transformers' `generate`, to trunkline's sampling options."""

from collections.abc import Mapping
from typing import Any

from trunkline.engine.generation import generation_spec
from trunkline.errors import TrunklineError
from trunkline.types import SamplingSpec

# What trlX samples with where `gen_kwargs` are silent. A top_k of 50 is the default of transformers 4.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "PPO": {"do_sample": True, "top_k": 50},
    "RFT": {"do_sample": True, "top_k": 50},
    "SFT": {"do_sample": False, "top_k": 50},
    "ILQL": {"do_sample": True, "top_k": 20, "beta": 1},
}
_LISTS = {"eos_token_id", "suppress_tokens", "stop_strings", "bad_words_ids"}  # for these a list is no sweep
_NO_EFFECT = {"synced_gpus", "early_stopping", "length_penalty", "max_length"}  # given one beam and max_new_tokens
_OFF = {"min_length": 0, "num_return_sequences": 1, "no_repeat_ngram_size": 0, "typical_p": 1}


def sweep(gen_kwargs: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings to evaluate with, by metric suffix. The first list is swept; any other gives its first value."""
    lists = {name: value for name, value in gen_kwargs.items() if isinstance(value, list) and name not in _LISTS}
    if empty := [name for name, values in lists.items() if not values]:
        raise TrunklineError(f"gen_kwargs[{empty[0]!r}] is an empty list.")
    first = {**gen_kwargs, **{name: values[0] for name, values in lists.items()}}
    if not lists:
        return {"": first}
    name, values = next(iter(lists.items()))
    return {f"@{name}={value}": first | {name: value} for value in values}


def unswept(gen_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return next(iter(sweep(gen_kwargs).values()))


def translated(method: str, gen_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """As trunkline's `generation_kwargs`, with ILQL's `beta` left in."""
    options = _DEFAULTS[method] | {name: value for name, value in gen_kwargs.items() if value is not None}
    options["min_length"] = max(options.get("min_length", 0), 0)
    options = {name: value for name, value in options.items() if name not in _NO_EFFECT and value != _OFF.get(name)}
    if options.get("eos_token_id") == -1:  # how programs ask for outputs of full length
        del options["eos_token_id"]
        options["min_new_tokens"] = options["max_new_tokens"]
    return options


def sampling(method: str, gen_kwargs: Mapping[str, Any], source: str) -> tuple[SamplingSpec, float | None]:
    """How to sample outside training, and ILQL's weight on the advantage."""
    options = translated(method, gen_kwargs)
    beta = options.pop("beta") if method == "ILQL" else None
    if method == "ILQL" and not isinstance(beta, int | float):
        raise TrunklineError(f"{source}: beta must be a number, and is {beta!r}.")
    try:
        return generation_spec(options), beta
    except TrunklineError as error:
        raise TrunklineError(str(error).replace("generation_kwargs", source)) from None
