"""Options of rejection fine-tuning. The selection rule and its names are trlX's, and the rest is as in `GRPOConfig`."""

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
    """RFT"""

    aliases: ClassVar[dict[str, str]] = {"num_generations": "n_generations_per_prompt"}
    unsupported: ClassVar[dict[str, UnsupportedOption]] = OnlineConfig.unsupported | NO_RATIO

    learning_rate: NonNegative = option(
        2e-5, "Peak learning rate. Without max_steps it does not decay.", when=OWN_OPTIMIZER
    )
    num_train_epochs: Positive = option(
        4.0, "Stages. Each is one pass over the completions that it keeps.", when=BY_EPOCHS
    )
    n_generations_per_prompt: Count = option(32, "Completions of each prompt that a round adds to the pool.")
    n_improve_steps: Count = option(4, "Stages in a round.")
    start_percentile: Fraction = option(0.7, "A round's first stage keeps scores from this quantile of a prompt's up.")
    end_percentile: Fraction = option(
        0.95,
        "The quantile rises towards this, and stops one stage short.",
        when=if_config(lambda c: c.n_improve_steps > 1, "a round has one stage"),
    )
    num_generations_eval: Count = option(1, "Completions of each prompt in evaluation.", when=EVAL_DATA)
    temperature: Positive = option(1.0, "Divides the logits in sampling.", when=SamplingOptions.applies_when)
    shuffle_dataset: bool = option(True, "Shuffle the completions of each stage.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.start_percentile > self.end_percentile:
            yield f"start_percentile={self.start_percentile} is over end_percentile={self.end_percentile}."

    def percentile(self, stage: int) -> float:
        rise = (self.end_percentile - self.start_percentile) / self.n_improve_steps
        return self.start_percentile + stage % self.n_improve_steps * rise
