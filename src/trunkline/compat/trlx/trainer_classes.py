"""The trunkline trainer and config behind each of trlX's trainers.

This is the only file of the translator that reaches into a trainer's private parts.
"""

from typing import Any

import trunkline
from trunkline.config.grpo import RolloutShape
from trunkline.data.feed import ListFeed
from trunkline.data.prompts import Prompt
from trunkline.engine.generation import Generator
from trunkline.methods.replay import Replay
from trunkline.train.journal import Journal
from trunkline.trainers.base import Trainer
from trunkline.trainers.ppo import PPOTrainer


class _Endless(ListFeed[Prompt]):
    def take(self, count: int) -> list[Prompt]:
        taken: list[Prompt] = []
        while len(taken) < count:
            taken += super().take(count - len(taken))
        return taken


class AcceleratePPOTrainer(PPOTrainer):
    """trlX goes round the prompts until a rollout is full, however few they are."""

    def _replay(self, shape: RolloutShape, notes: list[str], *, shuffle_passes: bool = False) -> Replay:
        replay, args = super()._replay(shape, notes, shuffle_passes=shuffle_passes), self.args
        replay.feed = _Endless(self._prepared.train.items, args.order_seed if args.shuffle_dataset else None)
        return replay


def classes(method: str) -> tuple[Any, Any]:
    trainer = AcceleratePPOTrainer if method == "PPO" else getattr(trunkline, f"{method}Trainer")
    return trainer, getattr(trunkline, f"{method}Config")


def generator_of(native: Trainer) -> Generator:
    """Its sampler, policy and renderer. trlX samples from token ids, and `Trainer.generate` takes text."""
    return native._generator


def journal_of(native: Trainer) -> Journal:
    """trlX's evaluations and names go on the line of their step in metrics.jsonl, which `log` does not write."""
    return native._loop.journal
