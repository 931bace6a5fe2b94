"""GRPO (Shao et al., 2024): sample a group for each prompt, and move towards its better completions.

As in TRL, the default departs from the paper twice: no KL term, and DAPO's normaliser (Yu et al., 2025). RLOO and
REINFORCE++ are the same steps with another baseline. The token loss is in `policy_loss.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from trunkline.config.grpo import GRPOConfig
from trunkline.data.prompts import Prompt
from trunkline.maths import advantages as baselines
from trunkline.maths.losses import normalise
from trunkline.methods.entropy import EntropyBonus, most_uncertain
from trunkline.methods.method import RolloutLog, Update, timed
from trunkline.methods.online import Experience, Online, Replay, gap_metrics
from trunkline.methods.policy_loss import CHOSEN_ENTROPY, PolicyLoss, skipped_stats
from trunkline.model.policy import Policy
from trunkline.rollout.collector import Refill, Rollout, RolloutCollector
from trunkline.types import GAP, Floats, Sample

_TIED = "within every group the rewards were equal or missing"
_ALL_MASKED = "every completion hit max_completion_length and was masked"


class GRPO(Online):
    config: GRPOConfig

    def __init__(self, config: GRPOConfig, policy: Policy, collector: RolloutCollector, replay: Replay) -> None:
        super().__init__(config, policy, collector, replay, reference=bool(config.beta))
        self.bonus = EntropyBonus(config.entropy_coef)
        self._gap: dict[str, float] = {}

    def collect(self, step: int) -> Update:
        config, fresh = self.config, RolloutLog()

        def roll_out(prompts: Sequence[Prompt]) -> list[Experience]:
            refill = Refill(self.replay.spare, len(prompts) * config.max_resample_times, self._useless)
            rollout = self.collector(
                prompts, self.replay.shape.group, step, refill=refill if config.dynamic_sample else None
            )
            return self._experience(rollout, len(prompts), fresh, self.replay.reuses)

        batch = self.next_batch(step, roll_out)
        return replace(self._update(batch, step, fresh), after=partial(self._after, step, bool(fresh.records)))

    def evaluation(self, prompts: Sequence[Prompt], step: int) -> Iterator[Update]:
        rollout, fresh = self.held_out_rollout(prompts, step), RolloutLog()
        yield self._update(self._experience(rollout, len(prompts), fresh, reused=False), step, fresh)

    def _experience(self, rollout: Rollout, groups: int, fresh: RolloutLog, reused: bool) -> list[Experience]:
        config, samples = self.config, rollout.samples
        fresh.metrics, fresh.tokens = dict(rollout.metrics), sum(sample.size for sample in samples)
        old: list[Any] = [None] * len(samples)
        reference, penalty = old, np.zeros(len(samples))
        with timed(fresh.metrics, "reference"):
            # The sampler's own log-probs serve, unless its rounding would show in a ratio or is what gets measured.
            exact = self.policy.rounding == torch.float32 and not (config.use_vllm or config.correction)
            if self.reference and config.kl_in_reward:
                both = self.policy.score(samples, self.temperature, self.reference.installed)
                old, reference = [scored.logprobs for scored in both], [scored.reference for scored in both]
            elif reused and not exact:
                old = [scored.logprobs for scored in self.policy.score(samples, self.temperature)]
            elif reused:
                old = [sample.sampler_logprobs for sample in samples]
            # Over a frozen trunk, the reference waits for the training pass and shares it.
            if self.reference and not (config.kl_in_reward or self.policy.frozen):
                reference = [scored.logprobs for scored in self.reference.score(samples, self.temperature)]
        if self.reference and config.kl_in_reward:
            active = np.array([not self._masked(sample.finish_reason) for sample in samples])
            kl = active * np.array([(mine - theirs).sum() for mine, theirs in zip(old, reference, strict=True)])
            penalty, fresh.metrics["kl"] = config.beta * kl, kl.sum() / max(active @ list(map(len, old)), 1)

        advantages = self._advantages(rollout, penalty, groups)
        fresh.metrics["frac_reward_zero_std"] = float((advantages == 0).all(1).mean())
        fresh.records = [line | {"advantage": a} for line, a in zip(rollout.records, advantages.flat, strict=True)]
        fresh.records += rollout.discarded
        return list(map(Experience, samples, advantages.ravel().tolist(), old, reference))

    def _advantages(self, rollout: Rollout, penalty: Floats, groups: int) -> Floats:
        """[groups, size]"""
        config, reward_table = self.config, rollout.reward_table
        if config.normalises_each_reward:
            each = np.where(np.isnan(reward_table.totals), np.nan, reward_table.table).reshape(
                len(reward_table.table), groups, -1
            )
            return baselines.normalise_then_sum(
                each, reward_table.weights, 1e-8 if config.scale_rewards == "gdpo" else 1e-4
            )
        rewards = self._clipped(reward_table.totals) - penalty
        estimate = baselines.ESTIMATORS[config.advantage_estimator]
        advantages = estimate(rewards.reshape(groups, -1), config.scale_rewards)
        return baselines.standardise(advantages, rewards) if config.normalize_advantages else advantages

    def _update(self, batch: Sequence[Experience], step: int, fresh: RolloutLog) -> Update:
        config, coef = self.config, self.bonus.applied(self.config)
        active = np.array([not self._masked(item.sample.finish_reason) for item in batch])
        lengths = np.array([len(item.sample.targets) for item in batch])
        counted = lengths * active if config.mask_truncated_completions else lengths
        weights, count = normalise(config.normaliser, counted, self.collector.spec.max_new_tokens)
        items, weights = [item for item, on in zip(batch, active, strict=True) if on], weights[active]
        chosen = self._uncertain(items, step) if config.top_entropy_quantile < 1 else None
        bonus = coef * count / max(lengths @ active if chosen is None else sum(mask.sum() for mask in chosen), 1)

        # With no KL or entropy term, a completion with no advantage has no gradient. It stays in `count`.
        everything = (config.beta and not config.kl_in_reward) or coef or config.use_adaptive_entropy
        rows = [row for row, item in enumerate(items) if everything or item.advantage]
        return Update(
            [items[row].sample for row in rows],
            PolicyLoss(
                config, [items[row] for row in rows], weights[rows], chosen and [chosen[r] for r in rows], bonus
            ),
            count,
            self.temperature,
            self.reference.installed if self.reference and batch[0].reference_logprobs is None else None,
            no_signal=None if any(item.advantage for item in items) else _TIED if items else _ALL_MASKED,
            stats=skipped_stats(config, [item for item in items if not (everything or item.advantage)]),
            metrics=({} if rows else self._spot_check(batch[0], step)) | fresh.metrics,
            records=fresh.records,
            tokens=fresh.tokens,
        )

    def _clipped(self, totals: Floats) -> Floats:
        return np.clip(totals, *self.config.reward_clip_range or (-np.inf, np.inf))

    def _useless(self, totals: Floats, samples: Sequence[Sample]) -> bool:
        """Whether no completion of a group that would be trained stands out from it."""
        stands_out = baselines.centre(self._clipped(totals)) != 0
        return not any(on and not self._masked(s.finish_reason) for on, s in zip(stands_out, samples, strict=True))

    def _masked(self, finish_reason: str | None) -> bool:
        return finish_reason == "length" and (self.config.mask_truncated_completions or self.config.overlong_filter)

    def _uncertain(self, items: Sequence[Experience], step: int) -> list[Floats]:
        entropies: list[Any] = [item.sample.sampler_entropy for item in items]
        if any(item.sample.policy_version != step or item.sample.sampler_entropy is None for item in items):
            entropies = [scored.entropy for scored in self.policy.score([i.sample for i in items], self.temperature)]
        return most_uncertain(entropies, self.config.top_entropy_quantile)

    def _spot_check(self, item: Experience, step: int) -> dict[str, float]:
        """The gap between sampler and trainer, on a step that trains on nothing."""
        if item.sample.policy_version != step or item.sample.sampler_logprobs is None:
            return {}
        return gap_metrics(self.policy.score([item.sample], self.temperature)[0].logprobs, item.sample.sampler_logprobs)

    def _after(self, step: int, sampled: bool, metrics: dict[str, float]) -> None:
        config, entropy = self.config, metrics.pop(CHOSEN_ENTROPY, metrics.get("entropy"))
        # Sampler and trainer share their weights only in a rollout's first update, so later ones repeat its gap.
        if sampled:
            self._gap = {name: value for name, value in metrics.items() if name.startswith(GAP)}
        metrics |= self._gap
        if (config.entropy_coef or config.use_adaptive_entropy) and entropy is not None:
            metrics["policy_loss"] = metrics["loss"] + self.bonus.applied(config) * entropy
            self.bonus = self.bonus.after(entropy, config) if config.use_adaptive_entropy else self.bonus
            metrics["entropy_coef"] = self.bonus.coef
        self.sync_reference(step)

    def state(self) -> dict[str, Any]:
        return super().state() | {"gap": self._gap, "bonus": asdict(self.bonus)}

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        super().restore(state, data=data)
        self._gap = state["gap"]
        if self.config.use_adaptive_entropy:
            self.bonus = EntropyBonus(**state["bonus"])
