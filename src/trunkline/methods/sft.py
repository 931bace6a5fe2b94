"""Supervised fine-tuning: the targets' negative log-likelihood, as a mean over all the targets of an update."""

from collections.abc import Sequence
from typing import Any

from trunkline.data.feed import Feed
from trunkline.data.supervised import Example
from trunkline.maths.stats import mean
from trunkline.methods.method import Loss, Update
from trunkline.methods.offline import Offline
from trunkline.model.scores import Scores
from trunkline.types import Sample


class SFT(Offline[Example]):
    dropout = True

    def __init__(self, feed: Feed[Example], batch: int, loss_type: str) -> None:
        super().__init__(feed, batch)
        self.loss_type = loss_type

    def update(self, examples: Sequence[Example]) -> Update:
        samples = [sample for example in examples for sample in example]
        return supervised(samples, dft=self.loss_type == "dft", tokens=sum(sample.size for sample in samples))


def supervised(samples: list[Sample], *, dft: bool = False, **logged: Any) -> Update:
    weights = [sample.target_weights for sample in samples]

    def loss(scores: Scores) -> Loss:
        nll = -scores.logprobs * scores.per_token(weights)  # [targets]
        if dft:  # Wu et al., 2025, eq. 9
            nll = nll * scores.logprobs.detach().exp()
        return Loss(nll.sum(), {"entropy": mean(scores.entropy), "mean_token_accuracy": mean(scores.is_argmax)})

    return Update(samples, loss, sum(map(len, weights)), **logged)
