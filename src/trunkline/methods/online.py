"""What the methods that learn from their own rollouts share: the order of the updates, and a reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trunkline._util.gap import GAP
from trunkline.data.prompts import Prompt
from trunkline.methods.replay import Experience, Replay
from trunkline.model.policy import Policy
from trunkline.model.reference import Reference
from trunkline.rollout.collector import Rollout, Rollouts
from trunkline.types import Floats


class Online:
    """A subclass turns a rollout into experience, and experience into an update."""

    dropout = False

    def __init__(self, config: Any, policy: Policy, rollouts: Rollouts, replay: Replay, *, reference: bool) -> None:
        self.config, self.policy, self.rollouts, self.replay = config, policy, rollouts, replay
        self.reference, self.temperature = Reference(policy) if reference else None, rollouts.spec.temperature

    @property
    def steps_per_epoch(self) -> int | None:
        return self.replay.steps_per_epoch

    @property
    def epoch(self) -> float:
        return self.replay.epoch

    @property
    def update_size(self) -> str:
        return self.replay.update_size

    def next_batch(self, step: int, roll_out: Callable[[Sequence[Prompt]], list[Experience]]) -> list[Experience]:
        """`roll_out` is called when the last rollout is used up."""
        batch = self.replay.next(roll_out)
        if self.config.async_generate and (upcoming := self.replay.upcoming()):
            self.rollouts.ahead(upcoming, self.replay.shape.group, step + 1)
        return batch

    def held_out_rollout(self, prompts: Sequence[Prompt], step: int) -> Rollout:
        group = self.config.num_generations_eval or self.replay.shape.group
        return self.rollouts(prompts, group, step, evaluating=True)

    def sync_reference(self, step: int) -> None:
        if self.reference and self.config.syncs_after(step + 1):
            self.reference.move_towards_policy(self.config.ref_model_mixup_alpha)

    def state(self) -> dict[str, Any]:
        return {"replay": self.replay.state(), "reference": self.reference.weights if self.reference else None}

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        self.replay.restore(state["replay"] if data else None)
        if self.reference and state["reference"]:
            self.reference.load(state["reference"])


def gap_metrics(policy_logprobs: Floats, sampler_logprobs: Floats) -> dict[str, float]:
    gap = np.abs(policy_logprobs - sampler_logprobs)
    return {f"{GAP}/mean": float(gap.mean()), f"{GAP}/max": float(gap.max())}
