"""Rows to orders, and vLLM's answers back into the rows."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import count

from trunkline import distributed
from trunkline.sampling.sampler import Decode, Row
from trunkline.sampling.vllm.backend import Answer, Drawn, Engine, Order, Trouble
from trunkline.types import SamplingSpec


@dataclass(eq=False)
class Job:
    rows: Sequence[Row]
    order: Order
    place: int
    answer: Answer
    lag: int = 0  # updates made since it was sampled
    failures: int = 0


def order_for(rows: Sequence[Row], spec: SamplingSpec) -> Order:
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
        engine: Engine,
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
        self._places: dict[Row, int] = {}

    @property
    def ready(self) -> bool:
        return bool(self.jobs)

    def submit(self, siblings: Sequence[Row]) -> None:
        place = next(self._turns) % len(self.engine.facts)
        # Siblings come back together, and an episode must not wait for another's turn to end.
        for rows in [[row] for row in siblings] if siblings[0].resumable else [siblings]:
            self.start(rows, place)

    def resume(self, row: Row) -> None:
        self.start([row], self._places[row])

    def release(self, row: Row) -> None:
        del self._places[row]

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self) -> list[Row]:
        with self.waiting():
            self.engine.wait([job.answer for job in self.jobs])
            done = [job for job in self.jobs if job.answer.done()]
            failed = [job for job in done if isinstance(job.answer.exception(), Trouble)]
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

    def start(self, rows: Sequence[Row], place: int) -> None:
        order = order_for(rows, self.spec)
        job = self.early.pop(order, None) or Job(rows, order, place, self.engine.start(order, place))
        self.jobs.append(replace(job, rows=rows))
        self.first_orders.setdefault(job.place, order)
        self._places |= {row: job.place for row in rows if row.resumable}

    def _retry(self, failed: Sequence[Job]) -> None:
        """A place is mended once for all the jobs that it failed."""
        for job in {job.place: job for job in sorted(failed, key=lambda job: job.failures)}.values():
            trouble = job.answer.exception()
            assert isinstance(trouble, Trouble)
            self.engine.recover(job.place, trouble, job.failures + 1)
        for job in failed:
            job.answer, job.lag, job.failures = self.engine.start(job.order, job.place), 0, job.failures + 1

    def _fill(self, row: Row, drawn: Drawn, job: Job) -> None:
        """The row decides where it ends, as on every sampler. If vLLM stopped before that, it is asked for more."""
        known = self.engine.facts[job.place].gives_logprobs(self.spec)
        row.lag = max(row.lag, job.lag)
        for token, logprob in zip(drawn.tokens, drawn.logprobs, strict=True):
            row.append(token, logprob if known else math.nan, math.nan, self.spec, self.decode)
            if row.finish_reason:
                return
        self.start([row], job.place)
