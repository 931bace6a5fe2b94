"""Picks the fastest sampler whose cached decoding matches the stock forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from trunkline._util.notices import notice
from trunkline.errors import TrunklineError
from trunkline.model.footprint import Footprint
from trunkline.model.memory import free_bytes
from trunkline.model.memory_plan import MAX_ROWS, cache_tokens
from trunkline.model.modes import training_mode
from trunkline.model.policy import Policy
from trunkline.model.probe import (
    check_against_stock,
    computing_in_fp32,
    failure_reason,
    probe_samples,
    retry_without_fast_layers,
)
from trunkline.model.sharding.gathered import GatheredModel
from trunkline.sampling.padded import PaddedSampler
from trunkline.sampling.sampler import Decode, LogitsHook, Request, Sampler, Stream
from trunkline.sampling.tree_sampler import TreeSampler
from trunkline.types import SamplingSpec


@dataclass
class GatheredSampler(Sampler):
    """`inner` samples from the mirror's copy. With `whole` the weights are gathered once, and else for every token."""

    inner: Sampler
    gathered_model: GatheredModel
    whole: bool
    decoder_start: int | None = None

    def __post_init__(self) -> None:
        self.name = self.inner.name
        if isinstance(self.inner, TreeSampler):  # weights are gathered to a new place for each rollout
            self.inner.keeper.release()

    @contextmanager
    def open(self, spec: SamplingSpec, hook: LogitsHook | None = None, span: int | None = None) -> Iterator[Stream]:
        with self.gathered_model.gathered(whole=self.whole), self.inner.open(spec, hook, span) as stream:
            yield stream


STEPS_PER_SYNC = {"cuda": 16}  # steps between two looks by the host; a row that ends idles for half as many


def build_sampler(
    policy: Policy, decode: Decode, decoder_start: int | None = None, max_tokens: int | None = None, gather: bool = True
) -> Sampler:
    """`gather` says whether sharded weights are gathered for the length of a rollout."""
    with policy.reading(whole=gather):
        sampler = _fastest(policy.inference_policy, decode, decoder_start, max_tokens)
        # Weights that are fetched block by block need the host at every block.
        if isinstance(sampler, TreeSampler) and (gather or not policy.gathered_model):
            _try_bursts(sampler)
    return GatheredSampler(sampler, policy.gathered_model, gather, decoder_start) if policy.gathered_model else sampler


def _fastest(policy: Policy, decode: Decode, decoder_start: int | None, max_tokens: int | None) -> Sampler:
    limits = MAX_ROWS.get(policy.device.type, 128), max_tokens or _cache_tokens(policy)
    padded = partial(PaddedSampler, policy, decode, *limits, decoder_start)
    candidates: list[tuple[Sampler, str]] = [
        (padded(), "in padded batches"),
        (padded(pad=False), "prompts of one length at a time"),
        (padded(use_cache=False), "without a cache, which is slow"),
    ]
    if policy.fallback is None:
        candidates.insert(0, (TreeSampler(policy, decode, *limits), "on the tree"))
    earlier = None  # why the candidate before failed
    for sampler, how in candidates:
        problem = failure_reason(partial(retry_without_fast_layers, policy, partial(_check, policy, sampler)))
        if problem is None:
            if earlier:
                notice(f"Sampling {how}: on the faster path {earlier}.")
            return sampler
        earlier = problem
    raise TrunklineError(f"This model cannot be sampled from: in generate {earlier}.")


def _try_bursts(sampler: TreeSampler) -> None:
    sampler.steps_per_sync = STEPS_PER_SYNC.get(sampler.policy.device.type, 0)
    check, limits = (
        partial(_check, sampler.policy, sampler, sampler.steps_per_sync + 4),
        (sampler.max_rows, sampler.max_tokens),
    )
    if sampler.steps_per_sync and (problem := failure_reason(check, optional=True)):
        sampler.steps_per_sync = 0
        sampler.max_rows, sampler.max_tokens = limits  # which it has halved if the bursts ran out of memory
        notice(f"Decoding one token at a time, because in bursts {problem}.")


def _check(policy: Policy, sampler: Sampler, length: int = 3) -> None:
    prompts = [tuple(one.ids[:size].tolist()) for one, size in zip(probe_samples(policy), (6, 5, 2), strict=True)]
    requests = [Request(prompt, 2, (number,)) for number, prompt in enumerate(prompts)]

    def compare() -> None:
        samples = [sample for group in sampler.sample(requests, SamplingSpec(length)) for sample in group][::2]
        check_against_stock(policy, samples, [s.sampler_logprobs for s in samples if s.sampler_logprobs is not None])

    with torch.no_grad(), training_mode(policy.model, False):
        with computing_in_fp32(policy):
            compare()
            exact = policy.dtype
        if policy.dtype != exact:  # half precision has code of its own
            compare()


def _cache_tokens(policy: Policy) -> int:
    """For a policy that no run has planned for."""
    footprint = Footprint(policy, policy.device.type)
    return cache_tokens(footprint, free_bytes(policy.device) - footprint.sampling_copies())
