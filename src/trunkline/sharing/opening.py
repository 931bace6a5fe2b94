"""How to open a saved model, for a run's last lines and for its card."""

import json
import shlex
from pathlib import Path
from typing import Any

import torch

from trunkline._util.files import ADAPTER_BASE, CONFIG_CHANGES, GUIDANCE
from trunkline.model.adapters import has_auto_class
from trunkline.model.architecture import auto_class, is_classifier_config
from trunkline.model.origin import Origin
from trunkline.model.precision import trained_whole
from trunkline.model.wrappers import base_of, is_peft, unwrapped

_PEFT_TASKS = ("CausalLM", "Seq2SeqLM", "SequenceClassification")  # which have an Auto class in PEFT


def holds_adapter(model: Any, folder: Path) -> bool:
    """Whether `model` was saved there as an adapter, and not with its adapter folded in."""
    folded = (folder / "config.json").exists() and not (folder / "adapter_config.json").exists()
    return is_peft(model) and not folded


def loading_code(model: Any, origin: Origin, name: str, folder: Path, *, on_hub: bool = False) -> str:
    """A Python expression that opens what `model` saved in `folder`, from the folder or repository `name`."""
    base, adapter = base_of(model), holds_adapter(model, folder)
    copied = (folder / ADAPTER_BASE / "config.json").exists()
    config = origin.config if adapter and origin.prefixes and not copied else base.config
    task = auto_class(config).__name__.removeprefix("AutoModelFor") if base.can_generate() else "SequenceClassification"
    remote = type(base).__module__.startswith("transformers_modules")
    options = ["trust_remote_code=True"] if remote else []
    if not adapter:
        return _call(f"transformers.AutoModelFor{task}", repr(name), *options)
    place = [] if model.active_adapter == "default" else [f"subfolder={model.active_adapter!r}"]
    if copied:
        where = f"huggingface_hub.snapshot_download({name!r}) + '/{ADAPTER_BASE}'"
        source = [where if on_hub else repr(f"{name}/{ADAPTER_BASE}")]
    else:
        options += _base_options(model, origin, name, folder)
        if has_auto_class(model):  # for a multimodal model, the adapter's config names the class
            return _call(f"peft.AutoPeftModelFor{task if task in _PEFT_TASKS else 'CausalLM'}", repr(name), *options)
        source = [f"{_call('peft.PeftConfig', repr(name), *place)}.base_model_name_or_path"]
        source += [f"revision={origin.revision!r}"] if origin.revision else []
    return _call("peft.PeftModel", _call(f"transformers.AutoModelFor{task}", *source, *options), repr(name), *place)


def _base_options(model: Any, origin: Origin, name: str, folder: Path) -> list[str]:
    """An adapter has no config of its own, so what it was trained with is given as its base model loads."""
    base = base_of(model)
    changes = json.loads(path.read_bytes()) if (path := folder / CONFIG_CHANGES).exists() else {}
    options = [] if base.can_generate() else ["num_labels=1"]
    if (
        options
        and is_classifier_config(origin.config or base.config)
        and (origin.config or base.config).num_labels != 1
    ):
        options.append("ignore_mismatched_sizes=True")
    options += [f"{setting}={value!r}" for setting, value in changes.items()]
    dtype = unwrapped(base.get_input_embeddings()).weight.dtype
    if any(weight.ndim == 1 for weight in trained_whole(model)):  # half precision would lose a trained norm's update
        dtype = torch.float32
    if dtype != (origin.config or base.config).dtype:  # transformers would take the stored one
        options.append(f"dtype={str(dtype).removeprefix('torch.')!r}")
    quantization: Any = getattr(base.config, "quantization_config", None)
    if hasattr(quantization, "to_diff_dict") and not getattr(origin.config, "quantization_config", None):
        settings = (f"{key}={value!r}" for key, value in quantization.to_diff_dict().items() if key[0] != "_")
        options.append(f"quantization_config=transformers.{type(quantization).__name__}({', '.join(settings)})")
    if base.can_generate():  # which holds the ids that end a reply
        options.append(f"generation_config={_call('transformers.GenerationConfig', repr(name))}")
    return options


def _call(loader: str, *arguments: str) -> str:
    return f"{loader}.from_pretrained({', '.join(arguments)})"


def whereabouts(model: Any, origin: Origin, folder: Path) -> str:
    lines = [f"The {'adapter' if holds_adapter(model, folder) else 'model'} is in {folder}."]
    lines.append(f"  Load it: {loading_code(model, origin, str(folder), folder)}")
    if (folder / GUIDANCE).exists():
        lines.append(f"  Guided:  trunkline.ILQLTrainer({str(folder)!r}).generate(prompts)")
    if base_of(model).can_generate():
        lines.append(f"  Try it:  trunkline chat {shlex.quote(str(folder))}")
    return "\n".join(lines)
