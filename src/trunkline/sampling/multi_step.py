"""Makes several decoding steps without waiting for the host, and keeps their graphs between rollouts.

A step has fixed shapes, and reads and writes only tensors that stay in place, so a CUDA graph can replay it. Rows
that end, and those that pad the batch, stay in it and change nothing. A hook must depend on its arguments alone.
"""

from collections import abc
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trunkline.model import memory
from trunkline.model.memory import free_bytes
from trunkline.model.memory_plan import KEPT_SHARE
from trunkline.model.policy import Policy
from trunkline.sampling.cache import KVCache, bucket
from trunkline.sampling.decode_attention import BranchAttention, StepShape, index_tables, padded
from trunkline.sampling.draw import check_numbers, choose, penalised, seen_cells
from trunkline.sampling.graphs import Graphs, Signature, Step
from trunkline.sampling.sampler import Decode, LogitsHook, Sequence
from trunkline.sampling.scheduler import Branch, sibling_ranks
from trunkline.tree.transfer import to_device
from trunkline.types import Ints, SamplingSpec


class _Inputs:
    """Flat integer tensors that keep their addresses, as a recorded step needs, and are filled by one copy."""

    def __init__(self, arrays: abc.Sequence[Ints], device: torch.device) -> None:
        self._joined = to_device(np.concatenate(arrays), device)
        self.tensors = self._joined.split([len(array) for array in arrays])

    def load(self, arrays: abc.Sequence[Ints]) -> None:
        """The arrays must have the sizes of the first ones."""
        self._joined.copy_(to_device(np.concatenate(arrays), self._joined.device))


class MultiStepDecoder:
    """Makes up to `steps` steps at a time, for branches of one row each."""

    def __init__(self, policy: Policy, graphs: Graphs, steps: int, spec: SamplingSpec) -> None:
        self.policy, self.graphs, self.steps, self.spec = policy, graphs, steps, spec
        self.cache = KVCache(policy.device, policy.fast_layers, fixed=steps > 0)
        self._rows: dict[int, _Rows] = {}  # by the number of branches
        self._recorded: dict[StepShape, tuple[_Inputs, Step]] = {}
        self._allocations = 0  # of the cache, when the steps were recorded

    @property
    def graph_count(self) -> int:
        return len(self._recorded)

    @property
    def nbytes(self) -> int:
        """About the device memory that it holds."""
        seen = sum(rows.seen.nbytes for rows in self._rows.values() if rows.seen is not None)
        return self.cache.nbytes + seen + (self.graphs.pool_bytes if self._recorded else 0)

    def run(self, branches: abc.Sequence[Branch], hook: LogitsHook | None, decode: Decode) -> None:
        """Appends tokens to every branch's row, to the end of its turn or of the burst."""
        rows, cache = [branch.rows[0] for branch in branches], self.cache
        limits = [row.turn_end(self.spec) for row in rows]
        steps = max(1, min(self.steps, max(limit - len(row.tokens) for row, limit in zip(rows, limits, strict=True))))
        longest = max(min(len(row.tokens) + steps, limit) - 1 for row, limit in zip(rows, limits, strict=True))
        room, length = cache.make_room(max(longest, *(len(row.tokens) for row in rows)))
        if cache.allocations != self._allocations:
            self._recorded = {}
            self._allocations, self._record = cache.allocations, self.graphs.recorder()
        slots, _, prompt, _ = cache.prompts.layers[0][0].shape
        shape = StepShape(min(bucket(len(rows)), room), slots, bucket(max(sibling_ranks(branches)) + 1), prompt, length)
        if shape.branches not in self._rows:
            self._rows[shape.branches] = _Rows(self.policy, self.spec, shape.branches, self.steps)
        state, tables = self._rows[shape.branches], index_tables(cache, branches, shape)
        state.load(rows, limits)
        if shape in self._recorded:
            inputs, step = self._recorded[shape]
            inputs.load(tables)
            step()
        else:
            inputs = _Inputs(tables, cache.device)
            step = self._record(partial(_step, self.policy, cache, shape, inputs, state, hook))  # and runs it once
            self._recorded[shape] = inputs, step
        for _ in range(steps - 1):
            step()
        state.unload(rows, steps, decode)

    def clear(self) -> None:
        """Frees the graphs and the cache."""
        self._rows, self._recorded, self._allocations = {}, {}, 0
        self.cache.clear()


def _step(
    policy: Policy, cache: KVCache, shape: StepShape, tables: _Inputs, rows: "_Rows", hook: LogitsHook | None
) -> None:
    """A row that has ended is fed its last token again, which stores the keys and values that are there already."""
    attention = BranchAttention(cache, shape, tables.tensors, rows.length)
    hidden = policy.extend(rows.token, attention.prompt_length + attention.newest, attention)
    logits = policy.head.logits(hidden)
    rows.draw(hook(hidden, logits) if hook else logits)


class _Rows:
    """What `Sequence` and `draw` keep on the host, for B rows and S steps, on the device."""

    def __init__(self, policy: Policy, spec: SamplingSpec, size: int, steps: int) -> None:
        self.spec, zeros = spec, partial(torch.zeros, device=policy.device)
        vocabulary = np.arange(policy.head.vocabulary)
        self.stops, self.bans = (policy.tensor(np.isin(vocabulary, ids)) for ids in (spec.stop_ids, spec.suppress_ids))
        self.index = torch.arange(size, device=policy.device)
        self._inputs = _Inputs([padded([], width) for width in (size, size, size, size, 1)], policy.device)
        # [B] the token to feed, the row's length with it, the length from which it may stop, and the one at which it
        # draws its last token, or 0 once it has ended. Then [1] the step.
        self.token, self.length, self.earliest, self.last, self.at = self._inputs.tensors
        self.seen = zeros(size, len(vocabulary), dtype=torch.bool) if spec.repetition_penalty != 1 else None
        self.uniforms = zeros(steps, size, 2, dtype=torch.float64)
        self.drawn = zeros(steps, size, 3, dtype=torch.float32)  # token, log-prob, entropy

    def load(self, rows: abc.Sequence[Sequence], limits: abc.Sequence[int]) -> None:
        steps, size, _ = self.uniforms.shape
        token = padded([row.tokens[-1] for row in rows], size)
        length = padded([len(row.tokens) for row in rows], size, 1)
        earliest = padded([row.turn_start + self.spec.min_new_tokens for row in rows], size)
        last = padded([limit - 1 for limit in limits], size)
        self._inputs.load([token, length, earliest, last, padded([], 1)])
        if self.spec.temperature:
            uniforms = np.zeros((steps, size, 2))
            uniforms[:, : len(rows)] = np.stack([_peek(row.random, steps) for row in rows], axis=1)
            self.uniforms.copy_(to_device(uniforms, self.uniforms.device))
        if self.seen is not None:
            cells = to_device(seen_cells(rows, self.seen.shape[1]), self.seen.device)
            self.seen.zero_().view(-1).index_fill_(0, cells, True)

    def draw(self, logits: Tensor) -> None:
        """From [B, vocabulary]."""
        points = self.uniforms.index_select(0, self.at)[0]
        tokens, drawn = choose(logits, self._steer, self.index, points, self.spec, blind=True)
        self.drawn.index_copy_(0, self.at, drawn.float()[None])
        if self.seen is not None:
            self.seen.scatter_(1, tokens[:, None], True)
        self.last.masked_fill_(self.stops[tokens], 0)
        continues = self.length < self.last
        self.token.copy_(torch.where(continues, tokens, self.token))
        self.length += continues
        self.at += 1

    def unload(self, rows: abc.Sequence[Sequence], steps: int, decode: Decode) -> None:
        """Only the host sees a stop string. What the device drew after one is dropped."""
        for row, drawn in zip(rows, self.drawn.cpu()[:steps, : len(rows)].transpose(0, 1).tolist(), strict=True):
            before = len(row.tokens)
            for token, logprob, entropy in drawn:
                check_numbers(logprob + entropy)
                row.append(int(token), logprob, entropy, self.spec, decode)
                if row.finish_reason:
                    break
            if self.spec.temperature:
                row.random.random(2 * (len(row.tokens) - before))

    def _steer(self, logits: Tensor) -> Tensor:
        if self.seen is not None:
            logits = torch.where(self.seen, penalised(logits, self.spec.repetition_penalty), logits)
        if self.spec.suppress_ids:
            logits = logits.masked_fill(self.bans, -torch.inf)
        if self.spec.min_new_tokens:
            logits = logits.masked_fill((self.length < self.earliest)[:, None] & self.stops, -torch.inf)
        return logits


def _peek(random: np.random.Generator, steps: int) -> np.ndarray:
    """The [steps, 2] numbers to come. They are not used up, since the row's next turn needs those that are left."""
    state = random.bit_generator.state
    uniforms = random.random((steps, 2))
    random.bit_generator.state = state
    return uniforms


TRAINING_BYTES = 12  # for the gradient and two moments of a trained weight
MAX_GRAPHS = 256


@dataclass(frozen=True)
class Recordings:
    decoder: MultiStepDecoder  # with its graphs and its KV cache
    casts: list[Tensor]  # the half-precision copies of weights
    signature: Signature

    @property
    def nbytes(self) -> int:
        return self.decoder.nbytes + sum(cast.nbytes for cast in self.casts)


class Keeper:
    """Holds a sampler's recordings while no stream uses them."""

    def __init__(self, policy: Policy) -> None:
        trained = sum(weight.numel() for weight in policy.parameters() if weight.requires_grad)
        self.device = policy.device
        self.limit = max(0, free_bytes(policy.device) - TRAINING_BYTES * trained) // KEPT_SHARE  # in bytes
        self._held: Recordings | None = None
        memory.holders.add(self)

    def take(self) -> Recordings | None:
        held, self._held = self._held, None
        return held

    def offer(self, recordings: Recordings) -> bool:
        """Keeps them if training has no need of their memory, and returns whether it did."""
        size = recordings.nbytes
        fits = size <= min(self.limit, (free_bytes(self.device) + size) // KEPT_SHARE)
        if wanted := fits and recordings.decoder.graph_count <= MAX_GRAPHS:
            self._held = recordings
        return wanted

    def release(self) -> bool:
        self.limit = 0
        return self.take() is not None
