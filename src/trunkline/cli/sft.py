"""`trunkline sft`"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trunkline.cli.inputs import Inputs, parse_run
from trunkline.cli.training import check_output_dir, train_and_save
from trunkline.config.options import option
from trunkline.config.script import load_function
from trunkline.config.sft import SFTConfig


@dataclass(kw_only=True)
class SFTInputs(Inputs):
    """Formatting"""

    formatting_func: str | None = option(None, "Turns a row into a text or a chat, as file.py:function.")

    def formatter(self) -> Callable[..., Any] | None:
        return load_function(self.formatting_func, "--formatting_func") if self.formatting_func else None


def run(argv: Sequence[str], summary: str) -> None:
    inputs, config = parse_run(argv, "sft", summary, SFTInputs, SFTConfig)
    check_output_dir(config, inputs.model)
    formatter = inputs.formatter()

    from trunkline.trainers.sft import SFTTrainer

    train_and_save(SFTTrainer(formatting_func=formatter, **inputs.trainer_arguments(config)))
