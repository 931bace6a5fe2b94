"""Options of rejection fine-tuning. The selection rule and its names are trlX's, and the others are GRPO's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from trunkline.config.idle import EVAL_DATA, if_config
from trunkline.config.online import OnlineConfig, SamplingOptions
from trunkline.config.options import Count, Fraction, NonNegative, Positive, UnsupportedOption, option
from trunkline.config.training import BY_EPOCHS, OWN_OPTIMIZER
from trunkline.config.unsupported_options import NO_RATIO


@dataclass(kw_only=True)
class RFTConfig(OnlineConfig):
    """Rejection fine-tuning"""

    aliases: ClassVar[dict[str, str]] = {"num_generations": "n_generations_per_prompt"}
    unsupported: ClassVar[dict[str, UnsupportedOption]] = OnlineConfig.unsupported | NO_RATIO

    learning_rate: NonNegative = option(
        2e-5,
        "Peak learning rate, which is reached at the end of the warm-up. It decays only if max_steps is set.",
        when=OWN_OPTIMIZER,
    )
    num_train_epochs: Positive = option(
        4.0,
        "Total number of training stages. Each stage selects the best completions sampled so far, and trains on them "
        "once. A positive max_steps overrides it.",
        when=BY_EPOCHS,
    )
    n_generations_per_prompt: Count = option(
        32,
        "Number of completions to sample for each prompt in each round of sampling. They join the pool that the "
        "stages select from.",
    )
    n_improve_steps: Count = option(
        4,
        "Number of training stages after each round of sampling. Each stage keeps fewer completions than the one "
        "before.",
    )
    start_percentile: Fraction = option(
        0.7,
        "Reward quantile, from 0 to 1, that a completion must reach among those of its prompt to be kept in the first "
        "stage after sampling.",
    )
    end_percentile: Fraction = option(
        0.95,
        "Reward quantile, from 0 to 1, towards which the threshold for keeping a completion rises from "
        "start_percentile. It rises in n_improve_steps equal steps, and the last stage stops one step short.",
        when=if_config(lambda c: c.n_improve_steps > 1, "n_improve_steps is 1"),
    )
    num_generations_eval: Count = option(
        1, "Number of completions to sample for each prompt during evaluation.", when=EVAL_DATA
    )
    temperature: Positive = option(
        1.0,
        "Sampling temperature. The logits are divided by it in sampling only, so a higher value gives more varied "
        "completions.",
        when=SamplingOptions.applies_when,
    )
    shuffle_dataset: bool = option(True, "Shuffle the selected completions before each training stage.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.router_replay:
            yield "router_replay cannot be used in RFT, which trains on completions of earlier policies. Leave it off."
        if self.start_percentile > self.end_percentile:
            yield f"start_percentile={self.start_percentile} is over end_percentile={self.end_percentile}."

    def percentile(self, stage: int) -> float:
        """Returns the reward quantile that completions must reach in `stage`, counted from 0 over the whole run."""
        rise = (self.end_percentile - self.start_percentile) / self.n_improve_steps
        return self.start_percentile + stage % self.n_improve_steps * rise
