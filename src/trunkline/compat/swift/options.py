"""The options of `swift rlhf` that need more than a new name."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from trunkline.config.idle import if_config
from trunkline.config.model import DROPOUT, FROM_HUB
from trunkline.config.options import Count, Fraction, Natural, OneOrMore, Options, PathText, Positive, option
from trunkline.errors import TrunklineError, first_line

Precision = Literal["bfloat16", "float16", "float32"]

_NEW_ADAPTER = if_config(lambda c: c.tuner_type == "lora", "tuner_type is 'full'") + if_config(
    lambda c: not c.adapters, "the adapter in --adapters has settings of its own"
)
_4_BITS = if_config(lambda c: c.quant_bits == 4, "quant_bits is not 4")


@dataclass(kw_only=True)
class TunerOptions(Options):
    """What is trained"""

    aliases: ClassVar[dict[str, str]] = {"train_type": "tuner_type"}

    tuner_type: Literal["lora", "full"] = option("lora", "An adapter or all weights. Also spelt --train_type.")
    lora_rank: Count = option(8, "The adapter's rank.", when=_NEW_ADAPTER)
    lora_alpha: Positive = option(32, "The adapter is scaled by lora_alpha / lora_rank.", when=_NEW_ADAPTER)
    lora_dropout: Fraction = option(
        0.05, "Stored with the adapter. Dropout is off in GRPO.", when=_NEW_ADAPTER + DROPOUT
    )
    lora_bias: Literal["none", "all", "lora_only"] = option("none", "Which biases are trained too.", when=_NEW_ADAPTER)
    target_modules: OneOrMore[str] | None = option(
        None,
        "Layers to adapt. By default all-linear.",
        when=_NEW_ADAPTER + if_config(lambda c: not c.target_regex, "target_regex takes precedence"),
    )
    target_regex: str | None = option(None, "The same as a pattern, which takes precedence.", when=_NEW_ADAPTER)
    modules_to_save: OneOrMore[str] | None = option(
        None, "Layers to train whole beside the adapter.", when=_NEW_ADAPTER
    )
    use_rslora: bool = option(False, "Scale by the square root of the rank.", when=_NEW_ADAPTER)
    use_dora: bool = option(False, "Train DoRA's magnitudes too.", when=_NEW_ADAPTER)
    quant_method: Literal["bnb"] | None = option(None, "Quantise the frozen weights with bitsandbytes.")
    quant_bits: int | None = option(None, "To 4 or 8 bits.")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = option("nf4", "The 4-bit format.", when=_4_BITS)
    bnb_4bit_use_double_quant: bool = option(True, "Also quantise its scales.", when=_4_BITS)
    bnb_4bit_compute_dtype: Precision | None = option(None, "By default that of the computation.", when=_4_BITS)

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if (self.quant_method or self.quant_bits) and not (self.quant_method and self.quant_bits in (4, 8)):
            yield "Quantising needs both --quant_method bnb and --quant_bits 4 or 8."
        if self.quant_method and self.tuner_type == "full":
            yield "--quant_method needs --tuner_type lora: a quantised model's own weights cannot be trained."
        layers = [*(self.target_modules or ()), *(self.modules_to_save or ())]
        for name in layers:
            if name.startswith("all-") and (name != "all-linear" or self.target_modules != [name]):
                yield f"{name} cannot be honoured here. Name the layers, or give --target_modules all-linear alone."
        try:
            re.compile(self.target_regex or "")
        except re.error as error:
            yield f"--target_regex is not a pattern ({error})."

    def peft_config(self) -> Any:
        if self.tuner_type == "full":
            return None
        from peft import LoraConfig

        layers = "all-linear" if self.target_modules in (None, ["all-linear"]) else self.target_modules
        return LoraConfig(
            r=self.lora_rank,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            bias=self.lora_bias,
            target_modules=self.target_regex or layers,
            modules_to_save=self.modules_to_save,
            use_rslora=self.use_rslora,
            use_dora=self.use_dora,
        )

    def quantization(self, dtype: str | None) -> Any:
        if not self.quant_method:
            return None
        from transformers import BitsAndBytesConfig

        return BitsAndBytesConfig(
            load_in_8bit=self.quant_bits == 8,
            load_in_4bit=self.quant_bits == 4,
            bnb_4bit_quant_type=self.bnb_4bit_quant_type,
            bnb_4bit_use_double_quant=self.bnb_4bit_use_double_quant,
            bnb_4bit_compute_dtype=self.bnb_4bit_compute_dtype or dtype or "float32",
        )


@dataclass(kw_only=True)
class SwiftOptions(TunerOptions):
    """Model and data"""

    aliases: ClassVar[dict[str, str]] = {"eval_dataset": "val_dataset"}

    rlhf_type: str | None = option(None, "The method. Required, and only grpo is available.")
    model: PathText | None = option(None, "A name on the Hugging Face Hub, or a folder.")
    model_revision: str | None = option(None, "A branch, tag or commit on the Hub.", when=FROM_HUB)
    torch_dtype: Precision | None = option(None, "The precision of frozen weights and of the computation.")
    adapters: PathText | None = option(None, "An adapter to go on training.")
    ref_adapters: PathText | None = option(None, "The same adapter, as part of the reference.")
    ref_model: PathText | None = option(None, "The same as model.")
    dataset: OneOrMore[PathText] | None = option(None, "Files, folders or Hub names, each as name[:subset][#count].")
    val_dataset: OneOrMore[PathText] | None = option(None, "The same, to evaluate on.")
    system: str | None = option(None, "A system message for rows that have none, or a .txt file that holds it.")
    enable_thinking: bool | None = option(None, "Passed to the chat template.")
    strict: bool | None = option(None, "Stop at a bad row. By default such rows are counted and left out.")
    add_version: bool = option(False, "Write to a new folder v<number>-<time> inside output_dir.")
    sleep_level: Natural = option(0, "Above 0, a colocated vLLM frees its weights and cache between rollouts.")
    vllm_server_group_port: OneOrMore[Count] | None = option(None, "Consecutive ports for vLLM's native transfer.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not (self.model or self.adapters):
            yield "--model is required."
        if not self.dataset:
            yield "--dataset is required."
        if self.adapters and self.tuner_type == "full":
            yield "--adapters needs --tuner_type lora."
        if (ports := self.vllm_server_group_port) and ports != list(range(ports[0], ports[0] + len(ports))):
            yield "--vllm_server_group_port must be consecutive ports."
        start = "cannot be honoured: the reference is the policy that training starts from"
        if self.ref_model and not same_model(self.ref_model, self.model):
            yield f"--ref_model {self.ref_model} {start}."
        if self.ref_adapters and not same_model(self.ref_adapters, self.adapters):
            yield f"--ref_adapters {self.ref_adapters} {start}."

    def system_text(self) -> str | None:
        return read_system(self.system)

    def output_folder(self, given: str | None) -> str:
        folder = Path(given or Path("output", Path(self.model or self.adapters or "").name))
        if not self.add_version:
            return str(folder)
        numbers = [int(match[1]) for path in folder.glob("v*") if (match := re.match(r"v(\d+)-", path.name))]
        return str(folder / f"v{max(numbers, default=-1) + 1}-{time.strftime('%Y%m%d-%H%M%S')}")


def same_model(one: str, other: str | None) -> bool:
    return other is not None and Path(one).resolve() == Path(other).resolve()


def read_system(system: str | None) -> str | None:
    """The message that `--system` gives, as text or as the name of a .txt file."""
    if system is None or not system.endswith(".txt"):
        return system and system.replace("\\n", "\n")
    try:
        return Path(system).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise TrunklineError(f"--system {system} cannot be read ({first_line(error)}).") from error
