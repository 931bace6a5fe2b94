"""The built-in sampler: in process, on the training weights, with a KV cache of its own."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trunkline._util.notices import warn
from trunkline.model.fp32 import uses_tf32
from trunkline.model.memory import is_out_of_memory, release_memory
from trunkline.model.memory_plan import CPU_PREFILL, PREFILL_BUDGETS
from trunkline.model.policy import Policy
from trunkline.sampling.decode_attention import DecodeStep
from trunkline.sampling.draw import draw
from trunkline.sampling.graphs import Graphs, Signature, step_signature
from trunkline.sampling.modes import Decoding
from trunkline.sampling.multi_step import Bursts, Keeper, Recordings
from trunkline.sampling.sampler import Decode, LogitsHook, Row, Sampler, Stream, out_of_memory
from trunkline.sampling.scheduler import Lane, Scheduler
from trunkline.tree.layout import build_tree, split_tree
from trunkline.types import SamplingSpec, shared_prefix


class TreeSampler(Sampler):
    """At most `max_rows` rows decode at once, in a cache of about `max_tokens` tokens."""

    name = "fast: built in, on the tree"

    def __init__(self, policy: Policy, decode: Decode, max_rows: int, max_tokens: int) -> None:
        self.policy, self.decode = policy, decode
        self.max_rows, self.max_tokens = max_rows, max_tokens
        self.burst = 0  # steps to make on the device before the host looks, if any
        self.graphs, self.keeper = Graphs(policy.device), Keeper(policy)

    @contextmanager
    def open(self, spec: SamplingSpec, hook: LogitsHook | None = None, span: int | None = None) -> Iterator[Stream]:
        with closing(_TreeStream(self, spec, hook, span or spec.max_new_tokens)) as stream:
            yield stream
            stream.keep()  # but not after an error, which may have left anything half done


class _TreeStream:
    def __init__(self, sampler: TreeSampler, spec: SamplingSpec, hook: LogitsHook | None, span: int) -> None:
        policy = sampler.policy
        self.sampler, self.policy, self.decode, self.spec, self.hook = sampler, policy, sampler.decode, spec, hook
        self.scheduler = Scheduler(sampler.max_rows, sampler.max_tokens, span)
        self.bursts = Bursts(policy, sampler.graphs, sampler.burst, spec)
        self.signature: Signature | None = None
        self._kept = False
        earlier = sampler.keeper.take()
        self.decoding = Decoding(policy, earlier.casts if earlier else ())
        # A tensor that is made in inference mode could not be written to by a later rollout.
        if sampler.burst and sampler.graphs.enabled and sampler.keeper.limit and not torch.is_inference_mode_enabled():
            self._adopt(earlier)
        self.cache = self.bursts.cache
        self._origins: dict[Row, Any] = {}  # the random state that each row under way began with

    @property
    def ready(self) -> bool:
        return self.scheduler.busy

    @property
    def _prefill_budget(self) -> int:
        budget = PREFILL_BUDGETS * self.policy.budget
        return min(budget, CPU_PREFILL) if self.policy.device.type == "cpu" else budget

    def submit(self, siblings: Sequence[Row]) -> None:
        self._origins.update((row, row.random.bit_generator.state) for row in siblings)
        self.scheduler.submit(siblings)

    def resume(self, row: Row) -> None:
        self.scheduler.resume(row)

    def release(self, row: Row) -> None:
        self._origins.pop(row)
        self.scheduler.release(row)

    def running(self) -> AbstractContextManager[None]:
        return self.decoding()

    def step(self) -> list[Row]:
        try:
            ended = self._burst() if self.bursts.steps and self.scheduler.steady else self._step()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        else:
            for row in ended:
                if not row.resumable:
                    del self._origins[row]
            return ended
        self._start_again()  # outside the handler, because the traceback holds the step's tensors
        return []

    def keep(self) -> None:
        """Offers the graphs to the next rollout."""
        if self.signature is not None and self.sampler.graphs.enabled:
            self._kept = self.sampler.keeper.offer(Recordings(self.bursts, self.decoding.casts, self.signature))

    def close(self) -> None:
        if not self._kept:
            self.bursts.clear()
        self.decoding.close()
        del self.bursts, self.cache  # so that a closed stream does not hold what the keeper frees

    def _adopt(self, earlier: Recordings | None) -> None:
        """Takes over an earlier rollout's graphs, if they compute what a step of this one would."""
        with self.decoding():
            traced = step_signature(self.policy, self.hook)
        settings = self.spec, self.bursts.steps, self.policy.tuned, uses_tf32(self.policy.device, None)
        self.signature = None if traced is None else [*settings, *traced]
        if earlier and earlier.signature == self.signature:
            self.bursts = earlier.bursts
            self.bursts.cache.reset()

    def _start_again(self) -> None:
        """With half the rows and cache. Unfinished rows draw the same tokens again, but tools cannot be run again."""
        sampler, rows = self.sampler, min(self.sampler.max_rows, len(self._origins))
        if rows <= 1 or any(row.resumable for row in self._origins):
            raise out_of_memory("one completion" if rows <= 1 else "episodes of several turns")
        self.bursts.clear()
        sampler.keeper.release()
        release_memory()
        sampler.max_rows, sampler.max_tokens = rows // 2, sampler.max_tokens // 2
        warn(f"Out of memory while sampling, so the cache is halved, and {sampler.max_rows} rows decode at once.")
        self.scheduler = Scheduler(sampler.max_rows, sampler.max_tokens, self.scheduler.span)
        siblings: dict[tuple[int, ...], list[Row]] = {}
        for row, origin in self._origins.items():
            row.rewind(0, origin)
            siblings.setdefault(row.prompt, []).append(row)
        for group in siblings.values():
            self.scheduler.submit(group)

    def _burst(self) -> list[Row]:
        self.cache.rows = self.scheduler.held
        self.cache.copy(self.scheduler.separate())
        lanes = list(self.scheduler.lanes)
        self.bursts.run(lanes, self.hook, self.decode)
        self.cache.copy(self.scheduler.advance())
        return [row for lane in lanes for row in lane.rows if row.finish_reason]

    def _step(self) -> list[Row]:
        scheduler = self.scheduler
        states = [self._decode(scheduler.lanes)] if scheduler.lanes else []
        first = len(scheduler.lanes)
        resuming = dict(enumerate(scheduler.readmit(), first))
        entering = scheduler.admit()
        self.cache.rows, self.cache.span = scheduler.held, scheduler.span
        self.cache.copy(scheduler.settle())
        states += [self._resume(part) for part in self._parts(resuming)]
        if entering:
            states.append(self._prefill(entering))
        hidden = torch.cat(states) if len(states) > 1 else states[0]  # [lanes, hidden]
        lanes = [lane.rows for lane in scheduler.lanes]
        logits = self.policy.head.logits(hidden)
        draw(self.hook(hidden, logits) if self.hook else logits, lanes, self.spec, self.decode)
        self.cache.copy(scheduler.advance())
        return [row for rows in lanes for row in rows if row.finish_reason]

    def _decode(self, lanes: Sequence[Lane]) -> Tensor:
        """Feeds each lane's newest token. This, `_resume` and `_prefill` give [lanes, hidden]."""
        step = DecodeStep(self.cache, lanes)
        return self.policy.extend(step.ids, step.positions, step)

    def _parts(self, lanes: dict[int, Lane]) -> Iterator[dict[int, Lane]]:
        """Runs of resuming lanes whose new tokens fit one forward."""
        part: dict[int, Lane] = {}
        size = 0
        for slot, lane in lanes.items():
            fresh = len(lane.tokens) - lane.cached
            if part and size + fresh > self._prefill_budget:
                yield part
                part, size = {}, 0
            part[slot], size = lane, size + fresh
        if part:
            yield part

    def _resume(self, lanes: dict[int, Lane]) -> Tensor:
        """Feeds what lies between each lane's KV and its next turn, and returns the hidden state at the end of it."""
        ids = [np.array(lane.tokens[lane.cached :]) for lane in lanes.values()]
        positions = [len(lane.prompt) + np.arange(lane.cached, len(lane.tokens)) for lane in lanes.values()]
        hidden = self.policy.extend(np.concatenate(ids), np.concatenate(positions), self.cache.resume(lanes))
        return hidden[self.policy.tensor(np.cumsum([len(part) for part in ids]) - 1)]

    def _prefill(self, lanes: Sequence[Lane]) -> Tensor:
        """Stores the lanes' prompts, and returns the hidden state at the end of each."""
        prompts = [np.array(lane.prompt) for lane in lanes]
        states: dict[int, Tensor] = {}
        for part in split_tree([[prompt] for prompt in prompts], self._prefill_budget):
            # A prompt's last token is always computed, since only its KV is stored and not its hidden state.
            trunk = min(shared_prefix(prompts[part[0]], prompts[index][:-1]) for index in part)
            past, past_slot = self.cache.longest_stored(prompts[part[0]][:trunk])
            tree = build_tree([prompts[index] for index in part])
            slots = [lanes[index].prompt_slot for index in part]
            attention = self.cache.prefill(self.policy.attention(tree, past), slots, past_slot)
            hidden = self.policy.extend(tree.ids[past:], tree.positions[past:], attention)
            ends = self.policy.tensor(np.array([path[-1] - past for path in tree.paths]))
            states.update(zip(part, hidden[ends], strict=True))
        return torch.stack([states[index] for index in range(len(lanes))])
