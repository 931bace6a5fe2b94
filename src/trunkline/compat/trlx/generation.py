"""Generates from token ids on the trainer's own sampler, with trlX's `gen_kwargs`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trunkline import distributed
from trunkline.data.supervised import check_vocabulary
from trunkline.engine.inputs import sampling_spec
from trunkline.errors import TrunklineError
from trunkline.model.heads import guided_scores
from trunkline.sampling.sampler import Request
from trunkline.trainers.generation import sample_ids
from trunkline.types import SamplingSpec

# trlX's sampling settings for what `gen_kwargs` leave out. A top_k of 50 is the default of transformers 4.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "PPO": {"do_sample": True, "top_k": 50},
    "RFT": {"do_sample": True, "top_k": 50},
    "SFT": {"do_sample": False, "top_k": 50},
    "ILQL": {"do_sample": True, "top_k": 20, "beta": 1},
}
_LISTS = {"eos_token_id", "suppress_tokens", "stop_strings", "bad_words_ids"}  # their lists are not sweeps
_NO_EFFECT = {"synced_gpus", "early_stopping", "length_penalty", "max_length"}  # given one beam and max_new_tokens
_OFF = {"min_length": 0, "num_return_sequences": 1, "no_repeat_ngram_size": 0, "typical_p": 1}


def sweep(gen_kwargs: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the settings to evaluate with, keyed by the suffix of their metrics.

    There is one setting for each value of the first list in `gen_kwargs`. Any other list gives only its first value.
    """
    lists = {name: value for name, value in gen_kwargs.items() if isinstance(value, list) and name not in _LISTS}
    if empty := [name for name, values in lists.items() if not values]:
        raise TrunklineError(f"gen_kwargs[{empty[0]!r}] is an empty list.")
    first = {**gen_kwargs, **{name: values[0] for name, values in lists.items()}}
    if not lists:
        return {"": first}
    name, values = next(iter(lists.items()))
    return {f"@{name}={value}": first | {name: value} for value in values}


def unswept(gen_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the first setting of the sweep."""
    return next(iter(sweep(gen_kwargs).values()))


def translated(method: str, gen_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Translates `gen_kwargs` into trunkline's `generation_kwargs`. ILQL's `beta` stays in the result."""
    options = _DEFAULTS[method] | {name: value for name, value in gen_kwargs.items() if value is not None}
    options["min_length"] = max(options.get("min_length", 0), 0)
    options = {name: value for name, value in options.items() if name not in _NO_EFFECT and value != _OFF.get(name)}
    if options.get("eos_token_id") == -1:  # how programs ask for outputs of full length
        del options["eos_token_id"]
        options["min_new_tokens"] = options["max_new_tokens"]
    return options


def sampling(method: str, gen_kwargs: Mapping[str, Any], source: str) -> tuple[SamplingSpec, float | None]:
    """Returns the sampling settings, and ILQL's weight on the advantage. `source` names `gen_kwargs` in errors."""
    options = translated(method, gen_kwargs)
    beta = options.pop("beta") if method == "ILQL" else None
    if method == "ILQL" and not isinstance(beta, int | float):
        raise TrunklineError(f"{source}: beta must be a number, but is {beta!r}.")
    try:
        return sampling_spec(options), beta
    except TrunklineError as error:
        raise TrunklineError(str(error).replace("generation_kwargs", source)) from None


def continue_ids(
    native: Any,
    method: str,
    prompts: Sequence[Sequence[int]],
    setting: Mapping[str, Any],
    key: tuple[int, ...],
    stop_sequences: Sequence[str] = (),
    *,
    across_ranks: bool = False,
) -> list[list[int]]:
    """Samples one output for each prompt.

    The random numbers depend only on the seed and `key`, so sampling here does not affect training. With
    `across_ranks`, every rank must call this with the same prompts, and each rank samples a share of them.
    """
    spec, beta = sampling(method, setting, "generate")
    engine = native.engine
    source, renderer = engine.setup.source, engine.setup.renderer
    longest = max(map(len, prompts), default=0) + (spec.max_new_tokens if renderer.decoder_start is None else 0)
    if source.context and longest > source.context:
        raise TrunklineError(
            f"A prompt of {max(map(len, prompts))} tokens with max_new_tokens={spec.max_new_tokens} is over the "
            f"model's context of {source.context}."
        )
    check_vocabulary(max(map(max, prompts), default=0), source.vocabulary)
    spec = replace(
        spec, stop_ids=(*renderer.stop_ids, *spec.stop_ids), stop_strings=(*stop_sequences, *spec.stop_strings)
    )
    requests = [Request(tuple(ids), 1, (native.args.seed, *key, at)) for at, ids in enumerate(prompts)]
    hook = None if beta is None else partial(guided_scores, engine.policy.inference_policy.heads, beta)
    if not across_ranks:
        return sample_ids(engine, requests, spec, hook)
    count = distributed.world_size()
    mine = requests[distributed.rank() :: count]
    shares = distributed.run_and_gather(
        lambda: [one.target_ids for (one,) in engine.sampler.sample(mine, spec, engine.version, hook)]
    )
    return [shares[at % count][at // count] for at in range(len(requests))]


def unpadded(input_ids: torch.Tensor, attention_mask: Any, pad: int | None) -> list[list[int]]:
    """Returns each row of `input_ids` without its padding. If there is no mask, the token `pad` marks the padding."""
    if input_ids.ndim != 2 or not input_ids.numel():
        raise TrunklineError(f"input_ids must be [rows, tokens], but has the shape {list(input_ids.shape)}.")
    if attention_mask is None:
        real = input_ids != pad if pad is not None else torch.ones_like(input_ids, dtype=torch.bool)
    else:
        real = torch.as_tensor(attention_mask, device=input_ids.device).bool()
    if real.shape != input_ids.shape or not real.any(1).all():
        raise TrunklineError("attention_mask must have the shape of input_ids, and leave a token in each row.")
    return [row[kept].tolist() for row, kept in zip(input_ids, real, strict=True)]


def padded(starts: torch.Tensor, outputs: Sequence[Sequence[int]], pad: int) -> torch.Tensor:
    """Appends each output to its row of `starts`, and pads on the right to [rows, start + longest output]."""
    width = max(map(len, outputs))
    return torch.cat([starts, starts.new_tensor([[*ids, *[pad] * (width - len(ids))] for ids in outputs])], dim=1)
