"""Options of GRPO and RLOO. Names and defaults are TRL 1.16's, and ms-swift's where TRL has none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from trunkline.config.idle import EVAL_DATA, if_config, if_on
from trunkline.config.online import OnlineConfig
from trunkline.config.options import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Options,
    Positive,
    Rules,
    UnsupportedOption,
    option,
)
from trunkline.config.training import OWN_OPTIMIZER, ReferenceOptions
from trunkline.config.unsupported_options import ROLLOUTS
from trunkline.config.vllm import Correction, CorrectionMode, OffPolicyOptions


def _scaling(value: Any) -> Any:
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


Scaling = Annotated[Literal["group", "batch", "none", "gdpo"], BeforeValidator(_scaling)]
Estimator = Literal["grpo", "rloo", "reinforce_plus_plus"]
Aggregation = Literal["sum_then_normalize", "normalize_then_sum"]
LossType = Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]
Normaliser = Literal["token", "sequence", "constant", "sum"]
Level = Literal["token", "sequence", "sequence_token", "sequence_sum"]

_DEFAULT_SCALING: dict[str, Any] = {"grpo": "group", "rloo": "none", "reinforce_plus_plus": "batch"}
_NORMALISERS: dict[str, Normaliser] = {"grpo": "sequence", "sapo": "sequence", "dr_grpo": "constant", "luspo": "sum"}

_HAS_KL = if_config(lambda c: c.beta, "beta is 0")
_SAPO = if_config(lambda c: c.loss_type == "sapo", "loss_type is not 'sapo'")
_VESPO = if_config(lambda c: c.loss_type == "vespo", "loss_type is not 'vespo'")
_ON_POLICY = "each rollout serves one update, so every ratio is 1 and nothing is clipped"
REUSES_ROLLOUTS = if_config(lambda c: c.rollout_shape()[0].is_reused, _ON_POLICY)
_NO_CLIPPING = "this loss_type does not clip by it"
_CLIPPED = if_config(lambda c: c.loss_type not in ("cispo", "sapo", "vespo"), _NO_CLIPPING)
_CAPPED = if_config(lambda c: c.loss_type not in ("sapo", "vespo"), _NO_CLIPPING)
# A cap below 1 binds even where every ratio is 1.
_HIGH_BINDS = if_config(
    lambda c: c.rollout_shape()[0].is_reused or (c.loss_type == "cispo" and (c.epsilon_high or 0) < 1), _ON_POLICY
)
_DELTA_BINDS = if_config(lambda c: c.rollout_shape()[0].is_reused or (c.delta or 0) < 1, _ON_POLICY)
_ADAPTS = if_on("use_adaptive_entropy")


def _level_matters(config: Any) -> bool:
    """Where every ratio is 1, a completion's mean ratio gives the tokens' gradient, unless they are weighed apart."""
    if config.importance_sampling_level in ("token", "sequence_sum") or config.rollout_shape()[0].is_reused:
        return True
    by_token = config.correction and not config.correction.by_sequence
    return config.importance_sampling_level == "sequence" and bool(
        by_token or config.beta or config.top_entropy_quantile < 1
    )


_LEVEL_MATTERS = if_config(_level_matters, _ON_POLICY)


@dataclass(frozen=True)
class RolloutShape:
    """A rollout is sampled at once, cut into `updates`, and passed over `iterations` times."""

    prompts: int  # in one update
    group: int
    updates: int
    iterations: int

    @property
    def is_reused(self) -> bool:
        return self.updates * self.iterations > 1


@dataclass(kw_only=True)
class AdvantageOptions(Options):
    """Advantages"""

    _derived: ClassVar[Rules] = {
        "scale_rewards": lambda c, given: _DEFAULT_SCALING.get(c.advantage_estimator) if given is None else given,
        "kl_in_reward": lambda c, given: c.advantage_estimator != "grpo" if given is None else given,
    }

    advantage_estimator: Estimator = option("grpo", "The baseline: the group's mean, or that of its other members.")
    scale_rewards: Scaling | None = option(
        None, "Whose spread divides the advantage. By default group; none for rloo; batch for reinforce_plus_plus."
    )
    multi_objective_aggregation: Aggregation = option(
        "sum_then_normalize",
        "How several rewards are combined.",
        when=if_config(
            lambda c: c.scale_rewards != "gdpo" or c.multi_objective_aggregation == "normalize_then_sum",
            "scale_rewards='gdpo' normalises each reward",
        ),
    )
    normalize_advantages: bool = option(
        False,
        "Standardise the advantages over the rollout, last of all.",
        when=if_config(lambda c: not c.normalises_each_reward, "normalize_then_sum and gdpo always standardise last"),
    )
    reward_clip_range: tuple[float, float] | None = option(None, "Clips each completion's total reward.")
    kl_in_reward: bool | None = option(
        None, "Take the KL from the reward and not the loss. By default so unless grpo.", when=_HAS_KL
    )
    dynamic_sample: bool = option(False, "Replace groups whose rewards are tied by groups of new prompts.")
    max_resample_times: Natural = option(
        3, "Bounds the new prompts, as a multiple of those in a rollout.", when=if_on("dynamic_sample")
    )

    @property
    def normalises_each_reward(self) -> bool:
        return self.scale_rewards == "gdpo" or self.multi_objective_aggregation == "normalize_then_sum"

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.reward_clip_range and self.reward_clip_range[0] >= self.reward_clip_range[1]:
            yield f"reward_clip_range={self.reward_clip_range} must be (low, high)."
        if self.normalises_each_reward and self.as_given("scale_rewards") in ("none", "batch"):
            yield f"normalize_then_sum scales within each group, so scale_rewards={self.scale_rewards!r} cannot apply."
        if self.normalises_each_reward and (
            self.advantage_estimator != "grpo" or self.kl_in_reward or self.reward_clip_range
        ):
            yield (
                "normalize_then_sum and gdpo have no total reward, so they do not go with advantage_estimator, "
                "kl_in_reward or reward_clip_range."
            )


@dataclass(kw_only=True)
class LossOptions(Options):
    """Policy loss"""

    aliases: ClassVar[dict[str, str]] = {"tau_pos": "sapo_temperature_pos", "tau_neg": "sapo_temperature_neg"}

    loss_type: LossType = option("dapo", "The objective, and by default its normaliser.")
    loss_normalizer: Normaliser | None = option(None, "Another normaliser than that of loss_type.")
    importance_sampling_level: Level = option(
        "token", "One ratio for each token, or for each completion.", when=_LEVEL_MATTERS
    )
    epsilon: NonNegative = option(
        0.2, "Clips the ratio below, and above unless epsilon_high is set.", when=_CLIPPED + REUSES_ROLLOUTS
    )
    epsilon_high: NonNegative | None = option(
        None, "Clips the ratio above. For cispo it is the cap, by default 5.", when=_CAPPED + _HIGH_BINDS
    )
    delta: Positive | None = option(None, "Caps the ratio also where the advantage is negative.", when=_DELTA_BINDS)
    sapo_temperature_pos: Positive = option(1.0, "SAPO's temperature for positive advantages.", when=_SAPO)
    sapo_temperature_neg: Positive = option(1.05, "SAPO's temperature for other advantages.", when=_SAPO)
    vespo_k_pos: Positive = option(2.0, "VESPO's exponent for advantages of 0 or more.", when=_VESPO)
    vespo_lambda_pos: Positive = option(3.0, "VESPO's decay for advantages of 0 or more.", when=_VESPO)
    vespo_k_neg: Positive = option(3.0, "VESPO's exponent for negative advantages.", when=_VESPO)
    vespo_lambda_neg: Positive = option(2.0, "VESPO's decay for negative advantages.", when=_VESPO)
    use_bias_correction_kl: bool = option(
        True,
        "Multiply the KL estimate by the ratio.",
        when=_HAS_KL + if_config(lambda c: not c.kl_in_reward, "the KL is taken from the reward"),
    )
    mask_truncated_completions: bool = option(False, "Train no completion that hit the length limit.")
    overlong_filter: bool = option(
        False,
        "The same, but their tokens still count in the normaliser.",
        when=if_config(lambda c: not c.mask_truncated_completions, "mask_truncated_completions takes precedence"),
    )
    off_policy_mask_threshold: NonNegative | None = option(None, "Drop bad completions that have drifted this far.")
    rollout_importance_sampling_mode: CorrectionMode | None = option(
        None, "Reweight by trainer over sampler probability."
    )
    rollout_importance_sampling_threshold: Positive = option(
        2.0, "The bound on that weight.", when=if_on("rollout_importance_sampling_mode")
    )

    @property
    def normaliser(self) -> Normaliser:
        return self.loss_normalizer or _NORMALISERS.get(self.loss_type, "token")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.delta and self.loss_type in ("cispo", "sapo", "vespo"):
            yield f"delta belongs to the clipped objective, and loss_type={self.loss_type!r} has none."
        if self.loss_type == "vespo" and self.importance_sampling_level != "token":
            yield "loss_type='vespo' has its own sequence weight. Leave importance_sampling_level unset."


@dataclass(kw_only=True)
class EntropyOptions(Options):
    """Entropy"""

    top_entropy_quantile: Fraction = option(1.0, "Train only this share of an update's tokens, the most uncertain.")
    entropy_coef: NonNegative = option(0.0, "Weight of a bonus for the mean token entropy.")
    use_adaptive_entropy: bool = option(False, "Apply the bonus only below entropy_target, and adapt its weight.")
    entropy_target: NonNegative = option(0.2, "In nats per token.", when=_ADAPTS)
    entropy_coef_delta: NonNegative = option(0.005, "How far the weight moves in a step.", when=_ADAPTS)
    entropy_coef_min: NonNegative = option(0.0, "The least that the weight moves to.", when=_ADAPTS)
    entropy_coef_max: NonNegative = option(1.0, "The most that the weight moves to.", when=_ADAPTS)


@dataclass(kw_only=True)
class GRPOConfig(AdvantageOptions, LossOptions, EntropyOptions, ReferenceOptions, OffPolicyOptions, OnlineConfig):
    """GRPO"""

    learning_rate: NonNegative = option(1e-6, "Peak learning rate.", when=OWN_OPTIMIZER)
    num_generations: Annotated[int, Field(ge=2)] = option(8, "Completions of each prompt.")
    num_generations_eval: Count | None = option(
        None, "The same in evaluation. By default num_generations.", when=EVAL_DATA
    )
    prompts_per_step: Count | None = option(None, "Prompts in an update, in place of the batch size.")
    steps_per_generation: Count | None = option(None, "Device batches sampled at once. By default one update's.")
    generation_batch_size: Count | None = option(None, "The same, counted in completions.")
    num_iterations: Count = option(1, "Passes over each rollout.")
    beta: NonNegative = option(0.0, "Weight of the KL to the starting policy. At 0 no reference is kept.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.sync_ref_model and not self.beta:
            yield "sync_ref_model needs a reference, and beta=0 keeps none."
        if self.steps_per_generation and self.generation_batch_size:
            yield "steps_per_generation and generation_batch_size are both set. Give one."

    @property
    def shuffles(self) -> bool:
        return self.shuffle_dataset or self.dynamic_sample

    @property
    def correction(self) -> Correction | None:
        """ms-swift's options, where they are set, take the place of TRL's."""
        if mode := self.rollout_importance_sampling_mode:
            return Correction(mode, None, self.rollout_importance_sampling_threshold)
        return super().correction

    def rollout_shape(self) -> tuple[RolloutShape, list[str]]:
        """Sizes in whole groups and whole updates, and a sentence for each that had to be rounded up."""
        group, notes = self.num_generations, []
        prompts = self.prompts_per_step or math.ceil(self.rows_per_update / group)
        update = prompts * group
        if not self.prompts_per_step and update != self.rows_per_update:
            notes.append(
                f"A batch of {self.rows_per_update} completions is not whole groups of num_generations={group}, "
                f"so an update takes {update}."
            )
        asked: float = self.generation_batch_size or update
        if self.steps_per_generation:
            step = update if self.prompts_per_step else self.rows_per_update
            asked = step * self.steps_per_generation / self.gradient_accumulation_steps
        updates = math.ceil(asked / update)
        if updates * update != asked:
            name = "steps_per_generation" if self.steps_per_generation else "generation_batch_size"
            notes.append(
                f"{name} asks for {asked:g} completions at once, which is not whole updates of {update}, "
                f"so a rollout takes {updates * update}."
            )
        return RolloutShape(prompts, group, updates, self.num_iterations), notes


@dataclass(kw_only=True)
class RLOOConfig(GRPOConfig):
    """RLOO"""

    aliases: ClassVar[dict[str, str]] = {
        "rloo_k": "num_generations",
        "kl_coef": "beta",
        "cliprange": "epsilon",
        "num_ppo_epochs": "num_iterations",
        "response_length": "max_completion_length",
    }
    unsupported: ClassVar[dict[str, UnsupportedOption]] = OnlineConfig.unsupported | ROLLOUTS

    num_generations: Annotated[int, Field(ge=2)] = option(2, "Completions of each prompt.")
    beta: NonNegative = option(0.05, "Weight of the KL, which is taken from the reward.")
    advantage_estimator: Estimator = option("rloo", "The baseline.")
    loss_type: LossType = option("grpo", "The clipped objective, as a mean over completions.")
    importance_sampling_level: Level = option("sequence_sum", "A completion is one action.")
