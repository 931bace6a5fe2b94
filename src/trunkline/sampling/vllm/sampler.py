"""The `Sampler` over vLLM. Before each rollout it sends any new weights, and checks that vLLM now is the policy."""

import math
from collections import abc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch

from trunkline import distributed
from trunkline._util.notices import warn
from trunkline.errors import TrunklineError
from trunkline.model.policy import Policy
from trunkline.model.precision import name_of
from trunkline.model.probe import probe_samples
from trunkline.model.reference import Reference
from trunkline.sampling.sampler import Decode, LogitsHook, Request, Sampler, Sequence, Stream, sequences_of
from trunkline.sampling.vllm.backend import Answer, Backend, BackendError, Drawn, Order
from trunkline.sampling.vllm.weights import check_ties
from trunkline.types import GAP, Floats, Sample, SamplingSpec


@dataclass(eq=False)
class Job:
    rows: abc.Sequence[Sequence]
    order: Order
    place: int
    answer: Answer
    lag: int = 0  # updates made since it was sampled
    failures: int = 0


def order_for(rows: abc.Sequence[Sequence], spec: SamplingSpec) -> Order:
    """The rest of the current turn, for rows with one history. It takes a number from the first row's generator."""
    row = rows[0]
    rest = replace(
        spec,
        max_new_tokens=max(row.turn_end(spec) - len(row.tokens), 1),
        min_new_tokens=max(spec.min_new_tokens - row.turn_length, 0),
    )
    return Order((*row.prompt, *row.tokens), len(rows), int(row.random.integers(1 << 62)), rest)


class VllmStream:
    """It holds no KV. A later turn goes to the same place, whose prefix cache has the earlier ones."""

    def __init__(
        self,
        engine: Backend,
        spec: SamplingSpec,
        decode: Decode,
        waiting: Callable[[], AbstractContextManager[None]],
        early: dict[Order, Job] | None = None,
    ) -> None:
        """`early` are jobs that were started before their rows existed."""
        self.engine, self.spec, self.decode, self.waiting = engine, spec, decode, waiting
        self.early = {} if early is None else early
        self.jobs: list[Job] = []
        self.first_orders: dict[int, Order] = {}  # by place
        self._turns = count(distributed.rank())
        self._places: dict[Sequence, int] = {}

    @property
    def ready(self) -> bool:
        return bool(self.jobs)

    def submit(self, siblings: abc.Sequence[Sequence]) -> None:
        place = next(self._turns) % len(self.engine.facts)
        # Siblings come back together, and an episode must not wait for another's turn to end.
        for rows in [[row] for row in siblings] if siblings[0].resumable else [siblings]:
            self.start(rows, place)

    def resume(self, row: Sequence) -> None:
        self.start([row], self._places[row])

    def release(self, row: Sequence) -> None:
        del self._places[row]

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self) -> list[Sequence]:
        with self.waiting():
            self.engine.wait([job.answer for job in self.jobs])
            done = [job for job in self.jobs if job.answer.done()]
            failed = [job for job in done if isinstance(job.answer.exception(), BackendError)]
            self._retry(failed)
        answered = [job for job in done if job not in failed]
        self.jobs = [job for job in self.jobs if job not in answered]
        for job in answered:
            for row, drawn in zip(job.rows, job.answer.result(), strict=True):
                self._fill(row, drawn, job)
        return [row for job in answered for row in job.rows if row.finish_reason]

    def close(self) -> None:
        for job in self.jobs:
            job.answer.cancel()

    def start(self, rows: abc.Sequence[Sequence], place: int) -> None:
        order = order_for(rows, self.spec)
        job = self.early.pop(order, None) or Job(rows, order, place, self.engine.start(order, place))
        self.jobs.append(replace(job, rows=rows))
        self.first_orders.setdefault(job.place, order)
        self._places |= {row: job.place for row in rows if row.resumable}

    def _retry(self, failed: abc.Sequence[Job]) -> None:
        """A place is mended once for all the jobs that it failed."""
        for job in {job.place: job for job in sorted(failed, key=lambda job: job.failures)}.values():
            trouble = job.answer.exception()
            assert isinstance(trouble, BackendError)
            self.engine.recover(job.place, trouble, job.failures + 1)
        for job in failed:
            job.answer, job.lag, job.failures = self.engine.start(job.order, job.place), 0, job.failures + 1

    def _fill(self, row: Sequence, drawn: Drawn, job: Job) -> None:
        """The row decides where it ends, as on every sampler. If vLLM stopped before that, it is asked for more."""
        known = self.engine.facts[job.place].gives_logprobs(self.spec)
        row.lag = max(row.lag, job.lag)
        for token, logprob in zip(drawn.tokens, drawn.logprobs, strict=True):
            row.append(token, logprob if known else math.nan, math.nan, self.spec, self.decode)
            if row.finish_reason:
                return
        self.start([row], job.place)


MAX_GAP = {torch.float32: 5e-3, torch.float16: 0.05, torch.bfloat16: 0.2}  # mean, in nats a token
CHECK_ROWS, CHECK_TOKENS = 4, 12


class VllmSampler(Sampler):
    name = "vLLM"

    def __init__(
        self,
        engine: Backend,
        policy: Policy,
        decode: Decode,
        max_gap: float | None = None,
        waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`waiting` is open while only vLLM is at work."""
        check_ties(policy.model)
        self.engine, self.policy, self._max_gap = engine, policy, max_gap
        self._stream = partial(VllmStream, engine, decode=decode, waiting=waiting)
        self._waiting, self._changed = waiting, True
        self._gaps: Floats = np.zeros(1)  # of the latest check, on the place that did worst
        self._last_orders: dict[int, Order] = {}
        self._early: dict[Order, Job] = {}
        self._earlier_weights: Reference | None = None  # that those were sampled from, if they must be rescored
        if self._coarser:
            warn(self._coarser)

    def weights_changed(self) -> None:
        self._changed = True

    @contextmanager
    def open(self, spec: SamplingSpec, hook: LogitsHook | None = None, span: int | None = None) -> Iterator[Stream]:
        assert hook is None, "vLLM shows no hidden states"
        try:
            self._make_ready()
            with closing(self._stream(self._within_vocabulary(spec), early=self._early)) as stream:
                yield stream
            self._last_orders |= stream.first_orders
        finally:
            self.engine.rest()

    def sample_ahead(self, requests: abc.Sequence[Request], spec: SamplingSpec) -> None:
        self._drop_early()
        if self._changed:
            self._make_ready()
        if self._earlier_weights:
            self._earlier_weights.move_towards_policy(1.0)
        elif not self._gives_logprobs(spec):
            self._earlier_weights = Reference(self.policy)
        stream = self._stream(self._within_vocabulary(spec))
        for request in requests:
            stream.submit(sequences_of(request))
        self._early = {job.order: replace(job, lag=1) for job in stream.jobs}

    def settle(self, samples: list[Sample], spec: SamplingSpec, version: int) -> tuple[list[Sample], dict[str, float]]:
        """The methods measure the gap on a whole rollout. Where that would not show vLLM's own, the check's stands."""
        metrics, samples = {f"{GAP}/limit": self.max_gap}, list(samples)
        behind = [sample.policy_version != version for sample in samples]
        if any(behind) or not self._gives_logprobs(spec):
            metrics |= {f"{GAP}/mean": float(self._gaps.mean()), f"{GAP}/max": float(self._gaps.max())}
        scorers: list[tuple[bool, Any]] = [(False, self.policy), (True, self._earlier_weights)]
        for earlier, scorer in scorers:
            rows = [at for at, one in enumerate(samples) if one.sampler_logprobs is None and behind[at] == earlier]
            scores = scorer.score([samples[at] for at in rows], spec.temperature or 1.0) if rows else []
            for at, scored in zip(rows, scores, strict=True):
                samples[at] = replace(samples[at], sampler_logprobs=scored.logprobs, sampler_entropy=scored.entropy)
        return samples, metrics | {"sampling/versions_behind": float(np.mean(behind))}

    def close(self) -> None:
        """At either end of a run, where the weights may also have been replaced."""
        self._drop_early()
        self._changed = True
        self.engine.close()

    def _drop_early(self) -> None:
        while self._early:
            self._early.popitem()[1].answer.cancel()

    def _make_ready(self) -> None:
        distributed.run_and_gather(self._finish_early)
        sent = self.engine.refresh(self.policy, self._changed)
        self._changed = False
        name = self._check()
        if self._gaps.mean() > self.max_gap and not sent:  # the caller has changed the weights
            self.engine.refresh(self.policy, changed=True)
            name = self._check()
        if not self._gaps.mean() <= self.max_gap:
            self._changed = True
            raise TrunklineError(
                f"The log-probs of {name} differ from the trainer's by {self._gaps.mean():.2g} on average, just after "
                f"a sync, and rounding explains at most {self.max_gap:g}. It holds another model or config, or stale "
                f"weights or cache. If it is quantised on purpose, raise vllm_max_logprob_gap. {self._coarser}".rstrip()
            )

    def _finish_early(self) -> None:
        """No weights may be sent under them."""
        with self._waiting():
            while unfinished := [job.answer for job in self._early.values() if not job.answer.done()]:
                self.engine.wait(unfinished)

    def _check(self) -> str:
        """Measures the gap on a few plain draws from each place, and names the worst."""
        drawn = [
            pair
            for pairs in distributed.run_and_gather(lambda: list(map(self._draw, self.engine.own)))
            for pair in pairs
        ]
        scores = iter(self.policy.score([row.to_sample(0) for _, rows in drawn for row in rows]))
        gaps = [np.abs(np.concatenate([next(scores).logprobs - row.logprobs for row in rows])) for _, rows in drawn]
        worst = int(np.argmax([gap.mean() for gap in gaps]))
        self._gaps = gaps[worst]
        return drawn[worst][0]

    def _draw(self, place: int) -> tuple[str, list[Sequence]]:
        """On a prompt of the last rollout, which a cache that was not cleared would still hold."""
        ids, length = tuple(probe_samples(self.policy.inference_policy)[0].ids[:4].tolist()), CHECK_TOKENS
        if last := self._last_orders.get(place):
            ids, length = last.ids, min(length, last.spec.max_new_tokens)
        facts, rows = self.engine.facts[place], sequences_of(Request(ids, CHECK_ROWS, (0,)))
        with closing(self._stream(SamplingSpec(min(length, facts.context - len(ids))))) as stream:
            stream.start(rows, place)
            while stream.ready:
                stream.step()
        return facts.name, rows

    @property
    def max_gap(self) -> float:
        """The largest mean gap to the trainer's log-probs that is allowed."""
        dtypes = self.policy.rounding, *(facts.dtype for facts in self.engine.facts)
        return self._max_gap or max(MAX_GAP[dtype] for dtype in dtypes)

    @property
    def _coarser(self) -> str:
        """A trainer that computes in vLLM's precision rounds its weights just as vLLM does. A finer one does not."""
        dtype = next((f.dtype for f in self.engine.facts if MAX_GAP[f.dtype] > MAX_GAP[self.policy.dtype]), None)
        if dtype is None:
            return ""
        theirs, ours = (name_of(one) for one in (dtype, self.policy.dtype))
        return (
            f"vLLM holds the weights in {theirs}, which rounds small updates away, and the trainer computes in {ours}, "
            f"so the two drift apart. Serve with --dtype {ours}, or train in {theirs}."
        )

    def _gives_logprobs(self, spec: SamplingSpec) -> bool:
        return all(facts.gives_logprobs(spec) for facts in self.engine.facts)

    def _within_vocabulary(self, spec: SamplingSpec) -> SamplingSpec:
        """A tokenizer may know stop ids that the model can never draw, and vLLM refuses those."""
        size = self.policy.text_config.vocab_size
        return replace(spec, stop_ids=tuple(token for token in spec.stop_ids if token < size))
