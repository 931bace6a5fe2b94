"""The token loss of the GRPO family: objective × masks × correction + KL − entropy bonus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trunkline.config.grpo import GRPOConfig
from trunkline.config.vllm import Correction
from trunkline.maths import losses
from trunkline.maths.stats import Stats, largest, mean, smallest
from trunkline.methods.method import Loss
from trunkline.methods.online import Experience
from trunkline.model.scores import Scores
from trunkline.types import GAP, Floats

CISPO_CAP = 5.0  # ScaleRL's (Khatri et al., 2025)
CHOSEN_ENTROPY = "entropy_of_trained_tokens"


@dataclass(frozen=True)
class PolicyLoss:
    config: GRPOConfig
    batch: Sequence[Experience]
    weights: Floats  # [samples], from the normaliser
    chosen: Sequence[Floats] | None = None  # the entropy mask
    bonus: float = 0.0  # on each chosen token's entropy

    def __call__(self, scores: Scores) -> Loss:
        config, batch, logprobs = self.config, self.batch, scores.logprobs  # [targets], like all that follows
        advantage = scores.per_sample(np.array([item.advantage for item in batch]))[scores.token_to_sample]
        sampler = scores.per_token([item.sample.sampler_logprobs for item in batch])
        fresh = batch[0].old_logprobs is None
        old = logprobs.detach() if fresh else scores.per_token([item.old_logprobs for item in batch])
        gap = (logprobs - sampler).abs()
        stats = {"entropy": mean(scores.entropy), f"{GAP}/mean": mean(gap), f"{GAP}/max": largest(gap)}

        ratio = self._ratio(logprobs - old, scores)
        correction = importance_weight(config.correction, old - sampler, scores, stats)
        loss = self._objective(scores, logprobs - old, ratio, advantage, correction, stats)
        if config.off_policy_mask_threshold is not None:  # DeepSeek-V3.2
            drift = scores.mean_by_sample(sampler - logprobs.detach())[scores.token_to_sample]
            loss = loss * ((advantage >= 0) | (drift <= config.off_policy_mask_threshold))
        chosen = torch.ones_like(loss) if self.chosen is None else scores.per_token(self.chosen)
        loss = loss * chosen
        if config.beta and not config.kl_in_reward:
            stored = [item.reference_logprobs for item in batch]
            kl = losses.kl_estimate(
                logprobs, scores.per_token(stored) if scores.reference is None else scores.reference
            )
            kl = kl * ratio if config.use_bias_correction_kl else kl
            loss, stats["kl"] = loss + config.beta * kl, mean(kl)

        total = (loss * scores.per_sample(self.weights)[scores.token_to_sample]).sum()
        if self.chosen is not None:
            trained = scores.where(np.concatenate([self.chosen[row] for row in scores.sample_ids]))
            stats[CHOSEN_ENTROPY] = mean(scores.entropy[trained])
        return Loss(total - self.bonus * (scores.entropy * chosen).sum() if self.bonus else total, stats)

    def _ratio(self, log_ratio: Tensor, scores: Scores) -> Tensor:
        match self.config.importance_sampling_level:
            case "sequence":  # GSPO (Zheng et al., 2025)
                log_ratio = scores.mean_by_sample(log_ratio)[scores.token_to_sample]
            case "sequence_token":  # GSPO-token: that value, with each token's own gradient
                log_ratio = (
                    scores.mean_by_sample(log_ratio).detach()[scores.token_to_sample] + log_ratio - log_ratio.detach()
                )
            case "sequence_sum":  # RLOO: a completion is one action
                log_ratio = scores.sum_by_sample(log_ratio)[scores.token_to_sample]
        return log_ratio.exp()

    def _objective(
        self, scores: Scores, log_ratio: Tensor, ratio: Tensor, advantage: Tensor, correction: Tensor, stats: Stats
    ) -> Tensor:
        config = self.config
        if config.loss_type == "cispo":
            cap = CISPO_CAP if config.epsilon_high is None else config.epsilon_high
            stats["cispo_clip_ratio"] = mean((ratio > cap) & (advantage > 0))
            return losses.cispo(ratio, advantage, scores.logprobs, cap) * correction
        if config.loss_type == "sapo":
            return losses.sapo(ratio, advantage, config.sapo_temperature_pos, config.sapo_temperature_neg) * correction
        if config.loss_type == "vespo":
            log_weight = correction.clamp(min=1e-8).log()
            by_sequence = config.correction and config.correction.by_sequence
            log_weight = scores.mean_by_sample(log_weight) if by_sequence else scores.sum_by_sample(log_weight)
            weight = losses.vespo_weight(
                scores.sum_by_sample(log_ratio.detach().clamp(-20, 20)) + log_weight,
                scores.mean_by_sample(advantage),
                (config.vespo_k_pos, config.vespo_lambda_pos),
                (config.vespo_k_neg, config.vespo_lambda_neg),
            )
            stats["vespo/phi_seq_mean"] = mean(weight)
            return -weight[scores.token_to_sample] * advantage * scores.logprobs
        low, high = config.epsilon, config.epsilon if config.epsilon_high is None else config.epsilon_high
        stats |= clip_stats(scores, (ratio < 1 - low) & (advantage < 0), (ratio > 1 + high) & (advantage > 0))
        return losses.clipped(ratio, advantage, low, high, config.delta) * correction


def importance_weight(correction: Correction | None, log_ratio: Tensor, scores: Scores, stats: Stats) -> Tensor:
    """[targets], for completions from a sampler whose arithmetic or weights are not the trainer's."""
    if correction is None:
        return torch.ones_like(log_ratio)
    weight = (scores.sum_by_sample(log_ratio) if correction.by_sequence else log_ratio).exp()
    bounded = weight.clamp(correction.low or 0.0, correction.high)
    weight = bounded if correction.mode.endswith("truncate") else weight.masked_fill(weight != bounded, 0.0)
    name = "sampling/importance_sampling_ratio"
    stats |= {f"{name}/min": smallest(weight), f"{name}/mean": mean(weight), f"{name}/max": largest(weight)}
    return weight[scores.token_to_sample] if correction.by_sequence else weight


def clip_stats(scores: Scores, low: Tensor, high: Tensor) -> Stats:
    return {
        "clip_ratio/low_mean": mean(low),
        "clip_ratio/low_min": smallest(scores.mean_by_sample(low.float())),
        "clip_ratio/high_mean": mean(high),
        "clip_ratio/high_max": largest(scores.mean_by_sample(high.float())),
        "clip_ratio/region_mean": mean(low | high),
    }


def skipped_stats(config: GRPOConfig, skipped: Sequence[Experience]) -> Stats:
    """What completions with no advantage would have added to the metrics: any known entropy, and no clipping."""
    if not skipped:
        return {}
    zeros, stats = torch.zeros(sum(len(item.sample.targets) for item in skipped)), Stats()
    if known := [entropy for item in skipped if (entropy := item.sample.sampler_entropy) is not None]:
        stats["entropy"] = mean(torch.from_numpy(np.concatenate(known)))
    if config.loss_type == "cispo":
        stats["cispo_clip_ratio"] = mean(zeros)
    elif config.loss_type not in ("sapo", "vespo"):
        stats |= {f"clip_ratio/{name}_mean": mean(zeros) for name in ("low", "high", "region")}
        stats |= {"clip_ratio/low_min": smallest(zeros), "clip_ratio/high_max": largest(zeros)}
    return stats
