"""Options of PPO. The maths and most names are trlX's, and the rest is as in `GRPOConfig`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from trunkline.config.grpo import REUSES_ROLLOUTS, RolloutShape
from trunkline.config.idle import EVAL_DATA, if_config
from trunkline.config.online import OnlineConfig
from trunkline.config.options import Count, Fraction, NonNegative, PathText, Positive, UnsupportedOption, option
from trunkline.config.training import OWN_OPTIMIZER, ReferenceOptions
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

    learning_rate: NonNegative = option(3e-6, "Peak learning rate.", when=OWN_OPTIMIZER)
    num_generations: Count = option(1, "Completions of each prompt.")
    num_generations_eval: Count | None = option(
        None, "The same in evaluation. By default num_generations.", when=EVAL_DATA
    )
    prompts_per_step: Count | None = option(None, "Prompts in an update, in place of the batch size.")
    num_rollouts: Count | None = option(None, "Completions sampled at once. By default one update's.")
    ppo_epochs: Count = option(4, "Shuffled passes over each rollout.")
    init_kl_coef: NonNegative = option(0.05, "Weight of the KL penalty in the reward. At 0 no reference is kept.")
    target_kl: Positive | None = option(None, "Adapts that weight towards this KL for each completion.")
    horizon: Count = option(
        10000, "The larger, the slower it adapts.", when=if_config(lambda c: c.target_kl, "there is no target_kl")
    )
    gamma: Fraction = option(1.0, "The discount.")
    lam: Fraction = option(0.95, "GAE's lambda.")
    cliprange: NonNegative = option(0.2, "Clips the ratio.", when=REUSES_ROLLOUTS)
    cliprange_value: NonNegative | None = option(
        0.2,
        "Clips the change in a value. None turns it off.",
        when=REUSES_ROLLOUTS + if_config(lambda c: c.vf_coef, "vf_coef is 0"),
    )
    vf_coef: NonNegative = option(1.0, "Weight of the value loss.")
    whiten_advantages: bool = option(True, "Standardise the advantages over the tokens of an update.")
    cliprange_reward: NonNegative | None = option(10.0, "Clips each score, before scaling. 0 or None turns it off.")
    scale_reward: Literal["running", "ref"] | None = option(None, "Divide by the spread of all scores, or by ref_std.")
    ref_std: Positive | None = option(None, "By default the spread of the first rollout's scores.")
    value_model: PathText | None = option(None, "A separate value model. By default a head on the policy's trunk.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.init_kl_coef and (self.target_kl or self.sync_ref_model):
            yield "target_kl and sync_ref_model need a reference, and init_kl_coef=0 keeps none."
        if self.target_kl and 5 * self.horizon <= (size := self.rollout_shape()[0].prompts * self.num_generations):
            yield f"horizon={self.horizon} is so short that one update of {size} would take the KL weight below 0."
        if self.ref_std and self.scale_reward != "ref":
            yield "ref_std is used only with scale_reward='ref'."

    @property
    def shuffles(self) -> bool:
        return True  # the passes over a rollout

    def rollout_shape(self) -> tuple[RolloutShape, list[str]]:
        """Sizes in whole groups and whole updates, and a sentence if they had to be rounded up."""
        group = self.num_generations
        prompts = self.prompts_per_step or math.ceil(self.rows_per_update / group)
        updates = math.ceil((self.num_rollouts or 1) / (prompts * group))
        size, asked = prompts * group, self.rows_per_update
        exact = (self.prompts_per_step or size == asked) and self.num_rollouts in (None, updates * size)
        notes = (
            [] if exact else [f"In whole groups, an update takes {size} completions and a rollout {updates * size}."]
        )
        return RolloutShape(prompts, group, updates, self.ppo_epochs), notes
