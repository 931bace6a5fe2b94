"""Supervised fine-tuning: the targets' negative log-likelihood, as a mean over all the targets of an update."""

from collections.abc import Sequence
from functools import partial

from trunkline.data.feed import Feed
from trunkline.data.supervised import Example
from trunkline.maths.stats import mean
from trunkline.methods.method import Loss, Update
from trunkline.methods.offline import Offline
from trunkline.model.scores import Scores
from trunkline.sample import Floats


class SFT(Offline[Example]):
    dropout = True

    def __init__(self, feed: Feed[Example], batch: int, loss_type: str) -> None:
        super().__init__(feed, batch)
        self.loss_type = loss_type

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
