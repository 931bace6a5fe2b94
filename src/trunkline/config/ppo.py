"""Options of PPO. The maths and most names are trlX's, and the other options are as in `GRPOConfig`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from trunkline.config.grpo import NUM_GENERATIONS_EVAL_HELP, PROMPTS_PER_STEP_HELP, REUSES_ROLLOUTS, RolloutShape
from trunkline.config.idle import EVAL_DATA, if_config
from trunkline.config.online import OnlineConfig
from trunkline.config.options import Count, Fraction, NonNegative, PathText, Positive, UnsupportedOption, option
from trunkline.config.training import LEARNING_RATE_HELP, OWN_OPTIMIZER, ReferenceOptions
from trunkline.config.unsupported_options import ROLLOUTS
from trunkline.config.vllm import OffPolicyOptions


@dataclass(kw_only=True)
class PPOConfig(ReferenceOptions, OffPolicyOptions, OnlineConfig):
    """PPO"""

    aliases: ClassVar[dict[str, str]] = {
        "num_ppo_epochs": "ppo_epochs",
        "kl_coef": "init_kl_coef",
        "beta": "init_kl_coef",
        "target": "target_kl",
        "response_length": "max_completion_length",
        "value_model_path": "value_model",
    }
    unsupported: ClassVar[dict[str, UnsupportedOption]] = OnlineConfig.unsupported | ROLLOUTS

    learning_rate: NonNegative = option(3e-6, LEARNING_RATE_HELP, when=OWN_OPTIMIZER)
    num_generations: Count = option(1, "Number of completions to sample for each prompt.")
    num_generations_eval: Count | None = option(None, NUM_GENERATIONS_EVAL_HELP, when=EVAL_DATA)
    prompts_per_step: Count | None = option(None, PROMPTS_PER_STEP_HELP)
    num_rollouts: Count | None = option(
        None,
        "Number of completions to sample in one rollout, rounded up to whole optimizer steps. By default a rollout "
        "holds the completions of one step.",
    )
    ppo_epochs: Count = option(
        4, "Number of training passes over each rollout. The completions are shuffled for each pass."
    )
    init_kl_coef: NonNegative = option(
        0.05,
        "Weight of the KL penalty against the reference model, which is subtracted from each token's reward. With "
        "target_kl it is only the initial weight. At 0 no reference model is kept.",
    )
    target_kl: Positive | None = option(
        None,
        "Target KL from the reference model, in nats per completion. The weight of the KL penalty is adapted to reach "
        "it. By default the weight stays at init_kl_coef.",
    )
    horizon: Count = option(
        10000,
        "Number of completions over which the weight of the KL penalty adapts to target_kl. A larger value adapts "
        "more slowly.",
        when=if_config(lambda c: c.target_kl, "there is no target_kl"),
    )
    gamma: Fraction = option(1.0, "Discount factor for future rewards, applied at each token. 1 means no discount.")
    lam: Fraction = option(
        0.95,
        "Lambda of generalised advantage estimation (GAE). A lower value relies more on the value model, and 1 uses "
        "the full returns.",
    )
    cliprange: NonNegative = option(
        0.2,
        "Clip the ratio of new to old token probability to between 1 - cliprange and 1 + cliprange.",
        when=REUSES_ROLLOUTS,
    )
    cliprange_value: NonNegative | None = option(
        0.2,
        "In the value loss, clip each predicted value to within this distance of its prediction at rollout time. None "
        "turns clipping off.",
        when=REUSES_ROLLOUTS + if_config(lambda c: c.vf_coef, "vf_coef is 0"),
    )
    vf_coef: NonNegative = option(1.0, "Weight of the value loss in the total loss. The policy loss has weight 1.")
    whiten_advantages: bool = option(
        True, "Normalise the advantages to mean 0 and variance 1, over all tokens of an optimizer step."
    )
    cliprange_reward: NonNegative | None = option(
        10.0,
        "Clip each reward to between minus and plus this value, before scale_reward applies. 0 or None turns clipping "
        "off.",
    )
    scale_reward: Literal["running", "ref"] | None = option(
        None,
        "Divide the rewards by the standard deviation of all rewards so far (running), or by ref_std (ref). By "
        "default rewards are not scaled.",
    )
    ref_std: Positive | None = option(
        None,
        "Value that scale_reward=ref divides the rewards by. By default it is the standard deviation of the first "
        "rollout's rewards.",
    )
    value_model: PathText | None = option(
        None,
        "Hub name or folder of a separate value model. By default the values come from an extra head on the policy.",
    )

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.init_kl_coef and (self.target_kl or self.sync_ref_model):
            yield "target_kl and sync_ref_model need a reference model, and init_kl_coef=0 keeps none."
        if self.target_kl and 5 * self.horizon <= (size := self.rollout_shape()[0].prompts * self.num_generations):
            yield (
                f"horizon={self.horizon} is so short that one update of {size} completions could take the KL weight "
                "below 0. Raise horizon."
            )
        if self.ref_std and self.scale_reward != "ref":
            yield "ref_std is used only with scale_reward='ref'."

    @property
    def shuffles(self) -> bool:
        return True  # each pass over a rollout is shuffled

    def rollout_shape(self) -> tuple[RolloutShape, list[str]]:
        """Returns the rollout's sizes in whole groups and whole updates, and a notice if they were rounded up."""
        group = self.num_generations
        prompts = self.prompts_per_step or math.ceil(self.rows_per_update / group)
        updates = math.ceil((self.num_rollouts or 1) / (prompts * group))
        size = prompts * group
        update_is_exact = self.prompts_per_step or size == self.rows_per_update
        notes = []
        if not (update_is_exact and self.num_rollouts in (None, updates * size)):
            notes.append(
                f"After rounding up to whole groups, an update takes {size} completions and a rollout {updates * size}."
            )
        return RolloutShape(prompts, group, updates, self.ppo_epochs), notes
