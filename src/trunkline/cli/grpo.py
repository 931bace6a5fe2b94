"""`trunkline grpo`"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trunkline.cli.flags import parse
from trunkline.cli.functions import load_function
from trunkline.cli.inputs import Inputs, check_output_dir, train_and_save
from trunkline.config.grpo import GRPOConfig
from trunkline.config.options import OneOrMore, option


@dataclass(kw_only=True)
class RewardInputs(Inputs):
    """Rewards"""

    reward_funcs: OneOrMore[str] | None = option(None, "Reward functions, each as file.py:function. Required.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.reward_funcs:
            yield "--reward_funcs is required."


def run(argv: Sequence[str], summary: str) -> None:
    inputs, config = parse(argv, "grpo", summary, [RewardInputs, GRPOConfig])
    check_output_dir(config)
    functions = [load_function(spec, "--reward_funcs") for spec in inputs.reward_funcs]

    from trunkline.trainers.grpo import GRPOTrainer

    train_and_save(GRPOTrainer(inputs.model, functions, config, inputs.dataset, peft_config=inputs.peft_config()))
