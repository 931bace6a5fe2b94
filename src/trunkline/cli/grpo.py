"""`trunkline grpo`"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import trunkline
from trunkline.cli.inputs import Inputs, parse_run
from trunkline.cli.training import check_output_dir, train_and_save
from trunkline.config.options import OneOrMore, Options, PathText, option
from trunkline.config.script import load_function
from trunkline.errors import TrunklineError

TRL_OVERLONG = 1280, 256  # the lengths that TRL's command gives get_soft_overlong_punishment


@dataclass(kw_only=True)
class RewardFlags(Options):
    """Rewards and tools"""

    logs_class_names: ClassVar[bool] = False  # of the built-ins, as ms-swift does

    reward_funcs: OneOrMore[str] | None = option(
        None, "Each is a built-in's name, a name in a plugin's orms, file.py:function, or a reward model."
    )
    reward_model_name_or_path: PathText | None = option(None, "A reward model, which comes first in the weights.")
    external_plugins: OneOrMore[PathText] | None = option(None, "Files that fill ms-swift's orms and multi_turns.")
    reward_model: OneOrMore[PathText] | None = option(None, "Reward models, which follow reward_funcs in the weights.")
    reward_model_plugin: OneOrMore[str] | None = option(None, "For each of them, default: read its one logit.")
    tools: OneOrMore[str] | None = option(None, "Functions that the model may call, each as file.py:function.")
    environment_factory: str | None = option(None, "The class of an episode's environment, as file.py:Class.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        plugins, models = self.reward_model_plugin or [], self.reward_model or []
        if plugins and len(plugins) != len(models):
            yield f"--reward_model_plugin has {len(plugins)} entries for {len(models)} of --reward_model."
        for name in sorted(set(plugins) - {"default"}):
            yield (
                f"--reward_model_plugin {name} cannot be honoured: only default is. For a model that writes its "
                "verdict, serve it and use --reward_funcs judge. For any other, load it in an ORM."
            )

    def rewards(self, config: Any) -> list[Any]:
        """As the trainer's `reward_funcs`. Runs the plugins."""
        from trunkline.compat.swift.plugins import check_default_rm, load_plugins, resolve
        from trunkline.rewards import get_soft_overlong_punishment

        load_plugins(self.external_plugins or ())
        if self.reward_model:
            check_default_rm()
        functions = [
            get_soft_overlong_punishment(*TRL_OVERLONG)
            if name == "get_soft_overlong_punishment"
            else resolve(name, config, wrap_built_ins=self.logs_class_names)
            for name in (name.removeprefix("trl.rewards.") for name in self.reward_funcs or ())
        ]
        return [*filter(None, [self.reward_model_name_or_path]), *functions, *(self.reward_model or ())]

    def required_rewards(self, config: Any) -> list[Any]:
        if not (rewards := self.rewards(config)) and not self.environment_factory:
            raise TrunklineError("--reward_funcs is required.")
        return rewards

    def turns(self) -> dict[str, Any]:
        """The trainer's `tools` and `environment_factory`."""
        tools = [load_function(spec, "--tools") for spec in self.tools or ()]
        factory = load_function(self.environment_factory, "--environment_factory") if self.environment_factory else None
        if factory is not None and not inspect.isroutine(factory):
            factory = type(factory)  # a class is loaded as an instance
        return {"tools": tools or None, "environment_factory": factory}


@dataclass(kw_only=True)
class RewardInputs(RewardFlags, Inputs):
    """All that an online method takes beside its config"""


def run(argv: Sequence[str], summary: str, method: str = "GRPO") -> None:
    inputs, config = parse_run(argv, method.lower(), summary, RewardInputs, getattr(trunkline, f"{method}Config"))
    rewards = inputs.required_rewards(config)
    check_output_dir(config, inputs.model)
    trainer_class = getattr(trunkline, f"{method}Trainer")
    train_and_save(trainer_class(reward_funcs=rewards, **inputs.turns(), **inputs.trainer_arguments(config)))
