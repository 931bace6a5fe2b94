"""What a training command takes beside its method's config: the model, the data and an adapter."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from trunkline.config.options import Count, Fraction, OneOrMore, Options, PathText, Positive, option
from trunkline.config.training import TrainingConfig
from trunkline.notices import notice


@dataclass(kw_only=True)
class AdapterInputs(Options):
    """LoRA"""

    use_peft: bool = option(False, "Train a LoRA adapter and leave the model's own weights as they are.")
    lora_r: Count = option(16, "The adapter's rank.")
    lora_alpha: Positive = option(32, "The adapter is scaled by lora_alpha / lora_r.")
    lora_dropout: Fraction = option(0.05, "Dropout on the adapter's input, in methods that use dropout.")
    lora_target_modules: OneOrMore[str] | None = option(None, "Layers to adapt, or all-linear. By default PEFT's.")
    lora_modules_to_save: OneOrMore[str] | None = option(None, "Layers to train whole beside the adapter.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        for name, value in vars(self).items():
            if name.startswith("lora_") and value != getattr(AdapterInputs, name) and not self.use_peft:
                yield f"{name} is set, but use_peft is not."

    def peft_config(self) -> Any:
        if not self.use_peft:
            return None
        from peft import LoraConfig

        targets = self.lora_target_modules
        return LoraConfig(
            r=self.lora_r,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules=targets[0] if targets == ["all-linear"] else targets,
            modules_to_save=self.lora_modules_to_save,
        )


@dataclass(kw_only=True)
class Inputs(AdapterInputs):
    """Model and data"""

    aliases: ClassVar[dict[str, str]] = {"model_name_or_path": "model", "dataset_name": "dataset"}

    model: PathText | None = option(None, "A Hub name or a folder. Required.")
    dataset: PathText | None = option(None, "A JSON Lines file or a Hub name. Required.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        yield from (f"--{name} is required." for name in ("model", "dataset") if not getattr(self, name))


def check_output_dir(config: TrainingConfig) -> None:
    """A command knows whether it will resume, so it can refuse a used folder before the weights load."""
    from trunkline.run.checkpoints import Checkpoints

    if not (config.resume_from_checkpoint or config.overwrite_output_dir):
        Checkpoints(config.output_dir).check_unused()


def train_and_save(trainer: Any) -> None:
    trainer.train()
    trainer.save_model()
    notice(f"The model is in {trainer.args.output_dir}. from_pretrained opens that folder.")
