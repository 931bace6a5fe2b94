"""GRPO (Shao et al., 2024): sample a group for each prompt, and move towards its better completions.

As in TRL, the default departs from the paper twice: no KL term, and DAPO's normaliser (Yu et al., 2025).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from trunkline.config.grpo import GRPOConfig
from trunkline.data.prompts import Prompt
from trunkline.maths import objectives
from trunkline.maths.advantages import group_advantages
from trunkline.maths.normalisers import Normaliser, normalise
from trunkline.maths.stats import Stats, largest, mean, smallest
from trunkline.methods.method import Loss, Update, timed
from trunkline.methods.replay import Experience, Replay
from trunkline.methods.rollouts import GAP, Rollouts
from trunkline.model.policy import Policy
from trunkline.model.reference import Reference
from trunkline.model.scores import Scores
from trunkline.sample import Floats

NORMALISERS: dict[str, Normaliser] = {"dapo": "token", "bnpo": "token", "grpo": "sequence", "dr_grpo": "constant"}


@dataclass
class _Fresh:
    """What is logged once, on the step that samples a rollout."""

    metrics: dict[str, float] = field(default_factory=dict)
    records: list[dict[str, Any]] = field(default_factory=list)
    tokens: int = 0


class GRPO:
    dropout = False

    def __init__(self, config: GRPOConfig, policy: Policy, rollouts: Rollouts, replay: Replay) -> None:
        self.config, self.policy, self.rollouts, self.replay = config, policy, rollouts, replay
        self.reference = Reference(policy) if config.beta else None
        self._gap: dict[str, float] = {}

    @property
    def steps_per_epoch(self) -> int | None:
        return self.replay.steps_per_epoch

    @property
    def epoch(self) -> float:
        return self.replay.epoch

    def collect(self, step: int) -> Update:
        fresh = _Fresh()
        batch = self.replay.next(partial(self._roll_out, step, fresh))
        lengths = np.array([len(item.sample.targets) for item in batch])
        weights, count = normalise(NORMALISERS[self.config.loss_type], lengths, self.rollouts.spec.max_new_tokens)
        return Update(
            [item.sample for item in batch],
            partial(self._loss, batch, weights),
            count,
            self.rollouts.spec.temperature,
            no_signal=None
            if any(item.advantage for item in batch)
            else "within every group the rewards were equal or missing",
            after=partial(self._after, batch[0].sample.policy_version == step),
            **vars(fresh),
        )

    def _after(self, on_policy: bool, metrics: dict[str, float]) -> None:
        """Sampler and trainer share their weights only in a rollout's first update, so later ones repeat its gap."""
        if on_policy:
            self._gap = {name: value for name, value in metrics.items() if name.startswith(GAP)}
        metrics |= self._gap

    def _roll_out(self, step: int, fresh: _Fresh, prompts: Sequence[Prompt]) -> list[Experience]:
        rollout = self.rollouts(prompts, self.replay.shape.group, step)
        samples, temperature = rollout.samples, self.rollouts.spec.temperature
        advantages = group_advantages(rollout.judged.totals.reshape(len(prompts), -1), self.config.scale_rewards)
        fresh.metrics = rollout.metrics | {"frac_reward_zero_std": float((advantages == 0).all(1).mean())}
        fresh.records = [record | {"advantage": a} for record, a in zip(rollout.records, advantages.flat, strict=True)]
        fresh.tokens = sum(sample.size for sample in samples)

        old: list[Floats | None] = [None] * len(samples)
        reference = old
        with timed(fresh.metrics, "reference"):
            if self.replay.reuses and self.policy.dtype == torch.float32:
                old = [sample.sampler_logprobs for sample in samples]
            elif self.replay.reuses:  # in half precision the sampler's rounding would show in the ratio
                old = [scored.logprobs for scored in self.policy.score(samples, temperature)]
            if self.reference:
                reference = [scored.logprobs for scored in self.reference.score(samples, temperature)]
        return list(map(Experience, samples, advantages.ravel().tolist(), old, reference))

    def _loss(self, batch: Sequence[Experience], weights: Floats, scores: Scores) -> Loss:
        config, logprobs = self.config, scores.logprobs  # [targets], like all that follows
        low, high = config.epsilon, config.epsilon if config.epsilon_high is None else config.epsilon_high
        advantage = scores.per_sample(np.array([item.advantage for item in batch]))[scores.sample]
        old = scores.per_token([item.old_logprobs for item in batch]) if self.replay.reuses else logprobs.detach()
        ratio = (logprobs - old).exp()

        loss = objectives.clipped(ratio, advantage, low, high, config.delta)
        stats = {"entropy": mean(scores.entropy)}
        stats |= _clip_stats(scores, (ratio < 1 - low) & (advantage < 0), (ratio > 1 + high) & (advantage > 0))
        if config.beta:
            kl = objectives.kl_estimate(logprobs, scores.per_token([item.reference_logprobs for item in batch]))
            if config.use_bias_correction_kl:
                kl = kl * ratio
            loss, stats["kl"] = loss + config.beta * kl, mean(kl)
        gap = (logprobs - scores.per_token([item.sample.sampler_logprobs for item in batch])).abs()
        stats |= {f"{GAP}/mean": mean(gap), f"{GAP}/max": largest(gap)}
        return Loss((loss * scores.per_sample(weights)[scores.sample]).sum(), stats)

    def state(self) -> dict[str, Any]:
        reference = self.reference.weights if self.reference else None
        return {"replay": self.replay.state(), "reference": reference, "gap": self._gap}

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        self.replay.restore(state["replay"] if data else None)
        self._gap = state["gap"]
        if self.reference and state["reference"]:
            self.reference.load(state["reference"])


def _clip_stats(scores: Scores, low: torch.Tensor, high: torch.Tensor) -> Stats:
    return {
        "clip_ratio/low_mean": mean(low),
        "clip_ratio/low_min": smallest(scores.mean_by_sample(low.float())),
        "clip_ratio/high_mean": mean(high),
        "clip_ratio/high_max": largest(scores.mean_by_sample(high.float())),
        "clip_ratio/region_mean": mean(low | high),
    }
