"""Supervised fine-tuning: the targets' negative log-likelihood, as a mean over all the targets of an update."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from math import ceil
from typing import Any

from trunkline.data.feed import Cursor, Feed
from trunkline.data.supervised import Example
from trunkline.maths.stats import mean
from trunkline.methods.method import Loss, Update
from trunkline.model.scores import Scores
from trunkline.sample import Floats


class SFT:
    dropout = True

    def __init__(self, feed: Feed[Example], batch: int, loss_type: str) -> None:
        self.feed, self.batch, self.loss_type = feed, batch, loss_type
        self._asked = batch

    @property
    def steps_per_epoch(self) -> int | None:
        return self.feed.per_epoch and ceil(self.feed.per_epoch / self.batch)

    @property
    def epoch(self) -> float:
        return self.feed.epoch

    def collect(self, step: int) -> Update:
        return self.update(self.feed.take(self.batch))

    def update(self, examples: Sequence[Example]) -> Update:
        samples = [sample for example in examples for sample in example]
        weights = [sample.weights[sample.targets] for sample in samples]
        return Update(
            samples, partial(self._loss, weights), sum(map(len, weights)), tokens=sum(sample.size for sample in samples)
        )

    def _loss(self, weights: Sequence[Floats], scores: Scores) -> Loss:
        loss = -scores.logprobs * scores.per_token(weights)  # [targets]
        if self.loss_type == "dft":  # Wu et al., 2025, eq. 9
            loss = loss * scores.logprobs.detach().exp()
        return Loss(loss.sum(), {"entropy": mean(scores.entropy), "mean_token_accuracy": mean(scores.likeliest)})

    def state(self) -> dict[str, Any]:
        return {"cursor": asdict(self.feed.cursor), "batch": self.batch}

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        self.feed.cursor, self.batch = (Cursor(**state["cursor"]), state["batch"]) if data else (Cursor(), self._asked)
