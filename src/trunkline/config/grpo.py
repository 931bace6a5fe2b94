"""Options of GRPO. Names and defaults are TRL 1.16's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trunkline.config.online import OnlineConfig
from trunkline.config.options import Count, NonNegative, Positive, option


def _scaling(value: Any) -> Any:
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


Scaling = Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling)]


@dataclass(frozen=True)
class RolloutShape:
    """A rollout is sampled at once, cut into `updates`, and passed over `iterations` times."""

    prompts: int  # in one update
    group: int
    updates: int
    iterations: int


@dataclass(kw_only=True)
class GRPOConfig(OnlineConfig):
    """GRPO"""

    learning_rate: NonNegative = option(1e-6, "Peak learning rate.")
    num_generations: Annotated[int, Field(ge=2)] = option(8, "Completions of each prompt.")
    prompts_per_step: Count | None = option(None, "Prompts in an update, in place of the batch size.")
    steps_per_generation: Count | None = option(None, "Device batches sampled at once. By default one update's.")
    generation_batch_size: Count | None = option(None, "The same, counted in completions.")
    num_iterations: Count = option(1, "Passes over each rollout.")
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo"] = option("dapo", "The objective and its normaliser.")
    scale_rewards: Scaling = option("group", "Whose standard deviation divides the advantage.")
    epsilon: NonNegative = option(0.2, "Clips the ratio below, and above unless epsilon_high is set.")
    epsilon_high: NonNegative | None = option(None, "Clips the ratio above.")
    delta: Positive | None = option(None, "Caps the ratio also where the advantage is negative.")
    beta: NonNegative = option(0.0, "Weight of the KL to the starting policy. At 0 no reference is kept.")
    use_bias_correction_kl: bool = option(True, "Multiply the KL estimate by the ratio.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.steps_per_generation and self.generation_batch_size:
            yield "steps_per_generation and generation_batch_size are both set. Give one."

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
