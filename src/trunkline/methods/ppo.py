"""PPO for language models (Schulman et al., 2017; Ziegler et al., 2019), with the same formulas as trlX.

At each token t, with ρ = π(o_t) / π_old(o_t), the value V, and the return R = A + V_old:

    r    = score − β (log π_old − log π_ref)                                  `PPO._experience`
    A    = Σ_k (γ λ)^k δ_{t+k}, where δ_t = r_t + γ V_{t+1} − V_t             `gae`
    loss = −min(ρ A, clip(ρ, 1 − ε, 1 + ε) A) + vf_coef (V − R)² / 2          `PPO._loss`

The loss is a mean over tokens. `whiten_advantages` standardises A in the first term, and `cliprange_value` clips V in
the second. The KL to the reference is a penalty on each token's reward, and never a term of the loss.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from trunkline.config.ppo import PPOConfig
from trunkline.data.prompts import Prompt
from trunkline.engine.engine import Engine
from trunkline.engine.loss import Loss, gap_metrics
from trunkline.engine.timing import Stopwatch
from trunkline.errors import TrunklineError
from trunkline.maths import losses
from trunkline.maths.stats import largest, mean, smallest
from trunkline.methods.method import RolloutLog, Update
from trunkline.methods.online import Experience, Online, Replay, importance_weight
from trunkline.model.precision import FP16_ADVICE
from trunkline.model.scores import Scores
from trunkline.rollout.collector import Rollout, RolloutCollector
from trunkline.types import GAP, Floats


class PPO(Online):
    """The method of `PPOTrainer`."""

    config: PPOConfig

    def __init__(self, config: PPOConfig, engine: Engine, collector: RolloutCollector, replay: Replay) -> None:
        super().__init__(config, engine, collector, replay, reference=bool(config.init_kl_coef))
        self.control = Control(config.init_kl_coef, Moments(), config.ref_std, 0.0, {})

    def _loss(self, items: Sequence[Experience], whitened: Sequence[Floats], batch: Scores) -> Loss:
        """Returns the loss summed over one micro-batch. Every tensor here is [targets]."""
        config, values = self.config, batch.heads["value"]
        advantage, old_values = batch.per_token(whitened), batch.per_token([item.values for item in items])
        returns = batch.per_token([item.advantage for item in items]) + old_values
        old = batch.per_token([item.old_logprobs for item in items])
        ratio = (batch.logprobs - old).exp()

        policy_loss = losses.clipped(ratio, advantage, config.cliprange)
        value_loss = losses.clipped_value(values, old_values, returns, config.cliprange_value)
        correction, stats = importance_weight(config.correction, items, old, batch)
        total = policy_loss * correction + config.vf_coef * value_loss
        means = {
            "losses/total_loss": total,
            "losses/policy_loss": policy_loss,
            "losses/value_loss": value_loss,
            "policy/approx_kl": losses.kl_estimate(old, batch.logprobs),
            "policy/clipfrac": policy_loss > -ratio * advantage,
            "ratio": ratio,
            "entropy": batch.entropy,
            "values/mean": values,
            "values/values_error": (values - returns) ** 2,
            "values/clipfrac": value_loss > (values - returns) ** 2 / 2,
            "returns/mean": returns,
        }
        stats |= {name: mean(tensor) for name, tensor in means.items()}
        for name, tensor in (("values", values), ("returns", returns)):
            stats |= {f"{name}/min": smallest(tensor), f"{name}/max": largest(tensor)}
        return Loss(total.sum(), stats)

    def collect(self, step: int) -> Update:
        log = RolloutLog()
        if prompts := self.replay.prompts_due():
            items, log, self.control = self._experience(self.collector(prompts, self.replay.shape.group, step))
            self.replay.hold(items)
        metrics = log.metrics | self.control.gap | {"kl_ctl_value": self.control.kl_coef}
        return self._update(self.next_items(step), replace(log, metrics=metrics))

    def evaluation(self, prompts: Sequence[Prompt], step: int) -> Iterator[Update]:
        items, log, _ = self._experience(self.held_out_rollout(prompts, step))
        yield self._update(items, log)

    def _experience(self, rollout: Rollout) -> tuple[list[Experience], RolloutLog, "Control"]:
        """Computes each completion's values and advantages. It also returns the updated `Control`."""
        config, samples, watch = self.config, rollout.samples, Stopwatch()
        with watch("reference"):
            scored = self.engine.score(samples, reference=self.reference is not None, temperature=self.temperature)
        log_ratios = [np.zeros(len(s.logprobs)) if s.reference is None else s.logprobs - s.reference for s in scored]
        rewards, control, metrics = self._scaled(rollout)

        batch = []
        for sample, old, log_ratio, reward in zip(samples, scored, log_ratios, rewards, strict=True):
            values = old.heads["value"]
            if not np.isfinite(values + log_ratio).all():  # NaN would later be mistaken for a missing score
                raise TrunklineError(f"The values or the reference's log-probs are not finite. {FP16_ADVICE}")
            advantages = gae(reward - control.kl_coef * log_ratio, values, config.gamma, config.lam)
            batch.append(Experience(sample, advantages, old.logprobs, values=values))

        kl = losses.kl_estimate(torch.from_numpy(np.concatenate(log_ratios)), torch.zeros(())).double()
        gaps = gap_metrics(samples, [old.logprobs for old in scored])
        gaps |= {name: value for name, value in rollout.metrics.items() if name.startswith(GAP)}
        by_completion = float(kl.sum()) / len(samples)
        if self.reference:
            metrics |= {"kl": float(kl.mean()), "policy/kl": by_completion}
        log = RolloutLog(rollout.metrics | watch.metrics | metrics, rollout.records, sum(one.size for one in samples))
        return batch, log, replace(control, kl=by_completion, gap=gaps)

    def _scaled(self, rollout: Rollout) -> tuple[list[Floats], "Control", dict[str, float]]:
        """Returns each completion's [targets] rewards, clipped and then scaled. They are NaN if it has no score."""
        bound, control = self.config.cliprange_reward or np.inf, self.control
        by_token = rollout.reward_table.by_token([len(sample.targets) for sample in rollout.samples])
        rewards = [np.clip(reward, -bound, bound) for reward in by_token]
        totals = np.array([reward.sum() for reward in rewards])
        totals = totals[~np.isnan(totals)]
        these, running = Moments().including(totals), control.scores.including(totals)
        control = replace(control, scores=running, ref_std=control.ref_std or these.std or None)
        metrics: dict[str, float] = {}
        for prefix, moments in (("rollout_scores/", these), ("rollout_scores/running_", running)):
            if moments.count:
                metrics |= {f"{prefix}mean": moments.mean, f"{prefix}std": moments.std}
        scale = {"running": running.std, "ref": control.ref_std, None: None}[self.config.scale_reward]
        return [reward / (scale or 1.0) for reward in rewards], control, metrics

    def _update(self, batch: Sequence[Experience], log: RolloutLog) -> Update:
        batch = [item for item in batch if not np.isnan(item.advantage).any()]  # drops completions with no score
        advantages: list[Any] = [item.advantage for item in batch]
        return Update(
            [item.sample for item in batch],
            partial(self._loss, batch, whiten(advantages) if self.config.whiten_advantages else advantages),
            sum(map(len, advantages)),
            self.temperature,
            no_signal=None if batch else "no completion was given a score",
            **vars(log),
        )

    def after_step(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        config, control, shape = self.config, self.control, self.replay.shape
        if config.target_kl and self.replay.finished_a_pass:
            coef = adapt_kl(control.kl_coef, control.kl, config.target_kl, shape.prompts * shape.group, config.horizon)
            self.control = replace(control, kl_coef=coef)
        return super().after_step(step, metrics)

    def state(self) -> dict[str, Any]:
        return super().state() | {"control": asdict(self.control)}

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        super().restore(state, data=data)
        self.control = Control(**state["control"] | {"scores": Moments(**state["control"]["scores"])})
        if not self.config.target_kl:
            self.control = replace(self.control, kl_coef=self.config.init_kl_coef)


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Returns the generalised advantage estimates (Schulman et al., 2016, eq. 16) of one completion, as [tokens].

    The value after the last token is 0.
    """
    deltas = rewards + gamma * np.append(values[1:], 0.0) - values
    advantages, later = np.empty(len(deltas)), 0.0
    for at in reversed(range(len(deltas))):
        advantages[at] = later = deltas[at] + gamma * lam * later
    return advantages


def whiten(parts: list[Floats]) -> list[Floats]:
    """Scales the parts to mean 0 and unbiased variance 1, measured over all of them together."""
    joined = np.concatenate(parts) if parts else np.zeros(0)
    if len(joined) < 2:
        return parts
    mean, scale = joined.mean(), math.sqrt(joined.var(ddof=1) + 1e-8)
    return [(part - mean) / scale for part in parts]


def adapt_kl(coef: float, kl: float, target: float, samples: int, horizon: int) -> float:
    """Returns the next KL coefficient of the adaptive controller (Ziegler et al., 2019, section 2.2)."""
    return coef * (1 + min(max(kl / target - 1, -0.2), 0.2) * samples / horizon)


@dataclass(frozen=True)
class Moments:
    """The running mean and variance of all the values seen so far, merged as in Chan et al., 1979."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared deviations

    @property
    def std(self) -> float:
        """The standard deviation. It is exactly 0 for tied values, so that nothing is divided by rounding noise."""
        std = math.sqrt(self.squares / max(self.count - 1, 1))
        return std if std > 1e-9 * abs(self.mean) else 0.0

    def including(self, values: Floats) -> "Moments":
        if not len(values):
            return self
        count, shift = self.count + len(values), float(values.mean()) - self.mean
        squares = self.squares + float(values.var()) * len(values) + shift**2 * self.count * len(values) / count
        return Moments(count, self.mean + shift * len(values) / count, squares)


@dataclass(frozen=True)
class Control:
    """The state that PPO carries between rollouts: the KL controller and the statistics that scale rewards."""

    kl_coef: float
    scores: Moments
    ref_std: float | None
    kl: float  # the current rollout's mean KL per completion
    gap: dict[str, float]  # the current rollout's sampler-trainer gap metrics
