"""`trunkline grpo`"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import trunkline
from trunkline.cli.flags import parse
from trunkline.cli.inputs import Inputs, check_output_dir, train_and_save
from trunkline.config.options import OneOrMore, option
from trunkline.errors import TrunklineError


@dataclass(kw_only=True)
class RewardInputs(Inputs):
    """Rewards"""

    reward_funcs: OneOrMore[str] | None = option(
        None, "Each is a built-in's name, file.py:function, or a reward model's name or folder. Required."
    )

    def rewards(self, config: Any) -> list[Any]:
        """As the trainer's `reward_funcs`."""
        return list(self.reward_funcs or ())


def run(argv: Sequence[str], summary: str, method: str = "GRPO") -> None:
    inputs, config = parse(argv, method.lower(), summary, [RewardInputs, getattr(trunkline, f"{method}Config")])
    if not (rewards := inputs.rewards(config)):
        raise TrunklineError("--reward_funcs is required.")
    check_output_dir(config, inputs.model)
    trainer_class = getattr(trunkline, f"{method}Trainer")
    train_and_save(trainer_class(reward_funcs=rewards, **inputs.trainer_arguments(config)))
