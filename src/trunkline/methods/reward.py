"""Trains a reward model with the Bradley-Terry loss (Ouyang et al., 2022).

The loss may also use Llama 2's margin, and a penalty that pulls the mean reward towards 0.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from trunkline.data.feed import Feed
from trunkline.data.supervised import Example
from trunkline.engine.loss import Loss
from trunkline.maths.stats import largest, mean, smallest, wins
from trunkline.methods.method import Update
from trunkline.methods.offline import Offline
from trunkline.model.scores import Scores
from trunkline.types import Floats


class BradleyTerry(Offline[Example]):
    def __init__(self, feed: Feed[Example], batch: int, centring: float | None, rounding: torch.dtype) -> None:
        super().__init__(feed, batch)
        self.centring, self.rounding = centring or 0.0, rounding

    def update(self, examples: Sequence[Example]) -> Update:
        samples = [sample for example in examples for sample in example]  # chosen, rejected, chosen, ...
        loss = partial(self._loss, np.array([sample.margin for sample in samples]))
        return Update(samples, loss, len(examples), together=2, tokens=sum(sample.size for sample in samples))

    def _loss(self, margins: Floats, batch: Scores) -> Loss:
        rewards = batch.heads["score"]  # [samples]
        chosen, rejected = rewards[::2], rewards[1::2]
        losses = -logsigmoid(chosen - rejected - batch.per_sample(margins)[::2])
        losses = losses + self.centring * (chosen + rejected) ** 2  # Eisenstein et al., 2023
        accuracy = wins(chosen - rejected, chosen.abs().clamp(min=1), self.rounding)
        stats = {"accuracy": accuracy, "margin": mean(chosen - rejected), "mean_reward": mean(rewards)}
        return Loss(losses.sum(), stats | {"min_reward": smallest(rewards), "max_reward": largest(rewards)})
