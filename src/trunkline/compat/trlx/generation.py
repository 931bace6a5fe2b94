"""Token ids in and token ids out, on the trainer's own sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trunkline import distributed
from trunkline.compat.trlx import gen_kwargs
from trunkline.compat.trlx.trainer_classes import generator_of
from trunkline.data.supervised import check_vocabulary
from trunkline.errors import TrunklineError
from trunkline.model.q_heads import guided_scores
from trunkline.sampling.sampler import Request


def continue_ids(
    native: Any,
    method: str,
    prompts: Sequence[Sequence[int]],
    setting: Mapping[str, Any],
    key: tuple[int, ...],
    stop_sequences: Sequence[str] = (),
    *,
    dealt: bool = False,
) -> list[list[int]]:
    """One output for each prompt. The draws follow from the seed and `key`, so training's are left alone.

    With `dealt`, every rank is here with the same prompts, and samples a share of them.
    """
    spec, beta = gen_kwargs.sampling(method, setting, "generate")
    generator, step = generator_of(native), native.state.global_step
    source, renderer = generator.setup.source, generator.setup.renderer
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
    hook = None if beta is None else partial(guided_scores, generator.policy.reader.heads, beta)
    if not dealt:
        return generator.sample(requests, spec, step, hook)
    count = distributed.world_size()
    mine = requests[distributed.rank() :: count]
    shares = distributed.each(lambda: [one.target_ids for (one,) in generator.sampler.sample(mine, spec, step, hook)])
    return [shares[at % count][at // count] for at in range(len(requests))]


def unpadded(input_ids: torch.Tensor, attention_mask: Any, pad: int | None) -> list[list[int]]:
    """Without a mask, `pad` marks the padding."""
    if input_ids.ndim != 2 or not input_ids.numel():
        raise TrunklineError(f"input_ids must be [rows, tokens], and has the shape {list(input_ids.shape)}.")
    if attention_mask is None:
        real = input_ids != pad if pad is not None else torch.ones_like(input_ids, dtype=torch.bool)
    else:
        real = torch.as_tensor(attention_mask, device=input_ids.device).bool()
    if real.shape != input_ids.shape or not real.any(1).all():
        raise TrunklineError("attention_mask must have the shape of input_ids, and leave a token in each row.")
    return [row[kept].tolist() for row, kept in zip(input_ids, real, strict=True)]


def padded(starts: torch.Tensor, outputs: Sequence[Sequence[int]], pad: int) -> torch.Tensor:
    """[rows, start + longest output]"""
    width = max(map(len, outputs))
    return torch.cat([starts, starts.new_tensor([[*ids, *[pad] * (width - len(ids))] for ids in outputs])], dim=1)
