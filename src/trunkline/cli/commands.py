"""The table of commands. It imports no config or trainer, so that `trunkline --help` starts at once."""

from dataclasses import dataclass
from typing import Any, Literal

import trunkline

# Commands of one family take the same flags beside their config, and `trunkline check` shows their data alike.
Family = Literal["sft", "online", "ilql", "preference"]


@dataclass(frozen=True)
class TrainingCommand:
    """A command that builds one trainer from its flags, trains and saves the model."""

    method: str  # "DPO" selects trunkline.DPOConfig and trunkline.DPOTrainer
    family: Family
    summary: str

    def config_class(self) -> Any:
        return getattr(trunkline, f"{self.method}Config")

    def trainer_class(self) -> Any:
        """Returns the trainer's class. This imports torch."""
        return getattr(trunkline, f"{self.method}Trainer")


TRAINING_COMMANDS = {
    "sft": TrainingCommand("SFT", "sft", "Fine-tune a model on texts, chats, or prompts with their completions."),
    "grpo": TrainingCommand("GRPO", "online", "Train a model against reward functions with GRPO."),
    "rloo": TrainingCommand("RLOO", "online", "The same with RLOO."),
    "ppo": TrainingCommand("PPO", "online", "The same with PPO and a value model."),
    "rft": TrainingCommand("RFT", "online", "Sample, keep the best by reward, fine-tune on those, and repeat."),
    "ilql": TrainingCommand("ILQL", "ilql", "Learn from texts or chats and their rewards, offline, with ILQL."),
    "dpo": TrainingCommand(
        "DPO", "preference", "Train a model on preference pairs with DPO, ORPO, SimPO or their like."
    ),
    "kto": TrainingCommand("KTO", "preference", "Train a model on replies labelled good or bad."),
    "reward": TrainingCommand("Reward", "preference", "Train a reward model on preference pairs."),
}

# The summary of every command. One that is not a training command is the function `run` in the module of its name.
COMMANDS = {
    "demo": "Teach a small model to answer in JSON with GRPO, in a few minutes.",
    **{name: command.summary for name, command in TRAINING_COMMANDS.items()},
    "rlhf": "Run an ms-swift GRPO command line.",
    "chat": "Talk to a model, or to the result of a run.",
    "report": "Rebuild a run's report.html, or compare runs.",
    "merge": "Fold an adapter into a plain model folder.",
    "eval": "Score a model with reward functions, or compare two.",
    "sample": "Write completions, or the best of n, as JSON Lines.",
    "check": "Show what a training command would train on and the memory it needs, without loading weights.",
    "convert": "Print a data source as JSON Lines in TRL's layout.",
    "cache": "List or clear the token cache.",
}
