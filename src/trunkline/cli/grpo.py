"""`trunkline grpo`"""

from collections.abc import Sequence
from dataclasses import dataclass

from trunkline.cli.flags import parse
from trunkline.cli.functions import load_function
from trunkline.cli.inputs import Inputs, check_output_dir, train_and_save
from trunkline.config.grpo import GRPOConfig
from trunkline.config.options import OneOrMore, option
from trunkline.errors import TrunklineError


@dataclass(kw_only=True)
class RewardInputs(Inputs):
    """Rewards"""

    reward_funcs: OneOrMore[str] | None = option(None, "Reward functions, each as file.py:function. Required.")


def run(argv: Sequence[str], summary: str) -> None:
    inputs, config = parse(argv, "grpo", summary, [RewardInputs, GRPOConfig])
    if not inputs.reward_funcs:
        raise TrunklineError("--reward_funcs is required.")
    check_output_dir(config, inputs.model)
    functions = [load_function(spec, "--reward_funcs") for spec in inputs.reward_funcs]

    from trunkline.trainers.grpo import GRPOTrainer

    train_and_save(GRPOTrainer(reward_funcs=functions, **inputs.trainer_arguments(config)))
