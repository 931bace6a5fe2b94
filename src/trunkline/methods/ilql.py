"""Implicit language Q-learning (Snell et al., 2022), with the same formulas as trlX.

An action is an output token, and its state is everything before it. The next state is the state of the row's next
action, so whatever a user or a tool writes in between is part of the transition.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from trunkline.config.ilql import ILQLConfig
from trunkline.data.feed import Feed
from trunkline.data.rewarded import Rewarded
from trunkline.engine.engine import Engine
from trunkline.engine.loss import Loss
from trunkline.maths.stats import largest, mean, smallest
from trunkline.methods.method import Update
from trunkline.methods.offline import Offline
from trunkline.model.heads import QHeads
from trunkline.model.scores import Scores
from trunkline.types import Floats


@dataclass(frozen=True)
class RewardScale:
    """Standardises a reward with the mean and standard deviation of the training rewards."""

    mean: float = 0.0
    std: float = 1.0

    def __call__(self, reward: float) -> float:
        return (reward - self.mean) / self.std


class ILQL(Offline[Rewarded]):
    def __init__(self, config: ILQLConfig, engine: Engine, feed: Feed[Rewarded], scale: RewardScale) -> None:
        super().__init__(feed, config.rows_per_update)
        self.config, self.engine, self.scale = config, engine, scale

    def update(self, rows: Sequence[Rewarded]) -> Update:
        samples = [sample for row in rows for sample in row.samples]
        weights = [sample.target_weights for sample in samples]
        return Update(
            samples,
            partial(self._loss, weights, self._endings(rows)),
            sum(map(len, weights)),
            tokens=sum(sample.size for sample in samples),
        )

    def _endings(self, rows: Sequence[Rewarded]) -> Floats:
        """Returns the backup r + γ V' for the last action of each sample.

        That is the reward for a row's last sample, and the discounted value of the next sample for any other.
        """
        later = iter(self.engine.score([sample for row in rows for sample in row.samples[1:]]))
        endings: list[float] = []
        for row in rows:
            endings += [self.config.gamma * next(later).heads["value"][0] for _ in row.samples[1:]]
            endings.append(self.scale(row.reward))
        return np.array(endings)

    def _loss(self, weights: Sequence[Floats], endings: Floats, batch: Scores) -> Loss:
        config, values = self.config, batch.heads["value"]  # [actions]
        q, q_logprobs, target_q = batch.heads["q"].unbind(1)  # each [actions, heads]
        last = batch.token_to_sample.diff(append=batch.token_to_sample.new_full([1], -1)) != 0
        backup = torch.where(
            last, batch.per_sample(endings)[batch.token_to_sample], config.gamma * values.detach().roll(-1)
        )
        advantage = target_q.detach().amin(1) - values
        weight = batch.per_token(weights)

        loss_q = weight * ((q - backup[:, None]) ** 2).sum(1)
        loss_v = weight * torch.where(advantage >= 0, config.tau, 1 - config.tau) * advantage**2
        loss_cql = weight * -q_logprobs.sum(1)
        loss_awac = weight * (config.beta * advantage.detach()).exp() * -batch.logprobs
        total = loss_q + loss_v + config.cql_scale * loss_cql + config.awac_scale * loss_awac

        terms = {"loss": total, "loss_q": loss_q, "loss_v": loss_v, "loss_cql": loss_cql, "loss_awac": loss_awac}
        stats = {f"losses/{name}": mean(term) for name, term in terms.items()}
        for name, tensor in [("values", values), *((f"qvalues/{at}", own) for at, own in enumerate(q.T))]:
            stats |= {f"{name}/mean": mean(tensor), f"{name}/min": smallest(tensor), f"{name}/max": largest(tensor)}
        return Loss(total.sum(), stats)

    def after_step(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """Moves the target Q heads towards the trained ones."""
        if (step + 1) % self.config.steps_for_target_q_sync == 0:
            heads = self.engine.policy.heads["q"]
            assert isinstance(heads, QHeads)
            heads.sync(self.config.alpha)
        return {}
