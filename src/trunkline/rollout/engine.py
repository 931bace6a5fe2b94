"""The built-in sampler: in process, on the training weights, with a KV cache of its own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trunkline.model.linear import fast_linears
from trunkline.model.modes import training_mode
from trunkline.model.policy import Policy
from trunkline.rollout.cache import KVCache
from trunkline.rollout.draw import draw
from trunkline.rollout.sampler import Decode, LogitsHook, Request, rows_of
from trunkline.rollout.scheduler import Lane, Scheduler
from trunkline.sample import Sample, SamplingSpec, shared_prefix
from trunkline.tree.layout import build_tree
from trunkline.tree.split import split_tree

PREFILL_BUDGETS = 4  # without a backward pass to feed, this many micro-batches' worth of tokens fit at once


class TreeSampler:
    """At most `max_rows` rows decode at once, in a cache of about `max_tokens` tokens."""

    def __init__(self, policy: Policy, decode: Decode, max_rows: int, max_tokens: int) -> None:
        self.policy, self.decode = policy, decode
        self.max_rows, self.max_tokens = max_rows, max_tokens

    def sample(
        self, requests: Sequence[Request], spec: SamplingSpec, version: int = 0, hook: LogitsHook | None = None
    ) -> list[list[Sample]]:
        groups = [rows_of(request) for request in requests]
        scheduler = Scheduler(self.max_rows, self.max_tokens, spec.max_new_tokens)
        for group in groups:
            scheduler.submit(group)
        model = self.policy.model
        with torch.no_grad(), training_mode(model, False), self.policy.autocast(), fast_linears(model, decoding=True):
            self._run(scheduler, spec, hook)
        return [[row.to_sample(version) for row in group] for group in groups]

    def _run(self, scheduler: Scheduler, spec: SamplingSpec, hook: LogitsHook | None) -> None:
        cache = KVCache(self.policy.device, spec.max_new_tokens)
        while scheduler.busy:
            states = [self._decode(cache, scheduler.lanes)] if scheduler.lanes else []
            if entering := scheduler.admit():
                states.append(self._prefill(cache, entering))
            hidden = torch.cat(states)  # [lanes, hidden]
            logits = self.policy.head.logits(hidden)
            draw(hook(hidden, logits) if hook else logits, [lane.rows for lane in scheduler.lanes], spec, self.decode)
            cache.copy(scheduler.advance())

    def _decode(self, cache: KVCache, lanes: Sequence[Lane]) -> Tensor:
        ids = np.array([lane.tokens[-1] for lane in lanes])
        positions = np.array([len(lane.prompt) + len(lane.tokens) - 1 for lane in lanes])
        return self.policy.extend(ids, positions, cache.decode(lanes))

    def _prefill(self, cache: KVCache, lanes: Sequence[Lane]) -> Tensor:
        """Stores the lanes' prompts, and returns the hidden state at the end of each."""
        prompts = [np.array(lane.prompt) for lane in lanes]
        states: dict[int, Tensor] = {}
        for part in split_tree([[prompt] for prompt in prompts], PREFILL_BUDGETS * self.policy.budget):
            # A prompt's last token is always computed, since only its KV is stored and not its hidden state.
            trunk = min(shared_prefix(prompts[part[0]], prompts[index][:-1]) for index in part)
            past, past_slot = cache.longest_stored(prompts[part[0]][:trunk])
            tree = build_tree([prompts[index] for index in part])
            attention = cache.prefill(tree, [lanes[index].prompt_slot for index in part], past, past_slot)
            hidden = self.policy.extend(tree.ids[past:], tree.positions[past:], attention)
            states.update(zip(part, hidden[[int(path[-1]) - past for path in tree.paths]], strict=True))
        return torch.stack([states[index] for index in range(len(lanes))])
