"""Supervised fine-tuning: the targets' negative log-likelihood, as a mean over all the targets of an update."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from trunkline.config.sft import SupervisedConfig
from trunkline.data.feed import Feed
from trunkline.data.supervised import Example
from trunkline.engine.engine import Engine
from trunkline.engine.loss import Loss
from trunkline.methods.method import Update
from trunkline.methods.offline import Offline
from trunkline.model.scores import Scores
from trunkline.types import Sample


class SFT(Offline[Example]):
    """The method of `SFTTrainer`. A subclass may override `token_losses`, or `update` for any other loss."""

    dropout = True

    def __init__(self, config: SupervisedConfig, engine: Engine, feed: Feed[Example]) -> None:
        super().__init__(feed, config.rows_per_update, "packs" if getattr(config, "packing", False) else "rows")
        self.config: Any = config
        self.engine = engine

    def token_losses(self, batch: Scores) -> Tensor:
        """Returns the loss of each target token, as [targets]."""
        if self.config.loss_type == "dft":  # Wu et al., 2025, eq. 9
            return -batch.logprobs * batch.logprobs.detach().exp()
        return -batch.logprobs

    def update(self, examples: Sequence[Example]) -> Update:
        """Returns the update for these rows. Each row is a list of samples, and most have one."""
        samples = [sample for example in examples for sample in example]
        return supervised(samples, self.token_losses, tokens=sum(sample.size for sample in samples))


def supervised(
    samples: list[Sample], token_losses: Callable[[Scores], Tensor] = lambda batch: -batch.logprobs, **logged: Any
) -> Update:
    """Returns an update whose loss is the weighted mean of `token_losses` over all the targets."""
    weights = [sample.target_weights for sample in samples]

    def loss(batch: Scores) -> Loss:
        total = (token_losses(batch) * batch.per_token(weights)).sum()
        return Loss(total, {"entropy": batch.entropy, "mean_token_accuracy": batch.is_argmax})

    return Update(samples, loss, sum(map(len, weights)), **logged)
