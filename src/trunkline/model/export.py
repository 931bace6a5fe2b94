"""Writing a model as a plain Hugging Face folder, and reading such a folder back in place."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import GenerationConfig

from trunkline.data.scored import CLOSED
from trunkline.errors import TrunklineError
from trunkline.model.loading import CONFIG_CHANGES, base_of, is_peft


def save_model(model: Any, tokenizer: Any, stop_ids: Sequence[int], folder: Path, *, resumable: bool = False) -> None:
    """The weights (under PEFT, the adapter), the tokenizer with its template, and the ids that end a reply.

    A `resumable` folder keeps the tensor names that the model has in memory, for `load_weights`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    base = base_of(model)
    with _true_to_the_weights(base, stop_ids):
        if not is_peft(model):
            model.save_pretrained(folder, save_original_format=not resumable)
        else:
            model.save_pretrained(str(folder))
            if base.can_generate():
                base.generation_config.save_pretrained(folder)
            elif getattr(base.config, CLOSED, False):
                changes = {CLOSED: True, "pad_token_id": base.config.get_text_config().pad_token_id}
                (folder / CONFIG_CHANGES).write_text(json.dumps(changes, indent=2))
    tokenizer.save_pretrained(folder)


def merged(model: Any) -> Any:
    """The plain model with the adapter folded in, checked to give the same outputs. `model` is used up."""
    base = base_of(model.eval())
    ids = torch.arange(5, 12, device=base.device)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if base.config.is_encoder_decoder else {})
    output, embedding = base.get_output_embeddings(), base.get_input_embeddings()
    if output is not None and output.weight is embedding.weight and any(map(_is_adapted, (output, embedding))):
        layer = output.get_base_layer() if _is_adapted(output) else output
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())  # or each would get the other's change
    with torch.no_grad():
        before = model(**inputs).logits.float()
        plain = model.merge_and_unload()
        gap = float((plain(**inputs).logits.float() - before).norm() / before.norm().clamp(min=1))
    if not gap <= (1e-3 if plain.dtype == torch.float32 else 0.1):
        raise TrunklineError(f"This adapter cannot be folded in: the outputs would change by {gap:.1%}.")
    vars(plain).pop("peft_config", None)
    return plain


def _is_adapted(layer: Any) -> bool:
    return hasattr(layer, "get_base_layer")


@contextmanager
def _true_to_the_weights(base: Any, stop_ids: Sequence[int]) -> Iterator[None]:
    """While open, the configs hold the stop ids, and claim no tie between weights that have parted."""
    generation, tied = getattr(base, "generation_config", None), getattr(base.config, "tie_word_embeddings", False)
    output = base.get_output_embeddings()
    try:
        if base.can_generate():
            base.generation_config = _with_stop_ids(generation, stop_ids)
        if tied and output is not None and output.weight.data_ptr() != base.get_input_embeddings().weight.data_ptr():
            base.config.tie_word_embeddings = False
        yield
    finally:
        if base.can_generate():
            base.generation_config = generation
        if tied:
            base.config.tie_word_embeddings = True


def remove_other_kind(model: Any, folder: Path, source: str) -> None:
    """A new model replaces the folder's old one. An adapter left beside full weights would be applied to them."""
    if is_peft(model) and folder.resolve() == Path(source).resolve():
        return  # those are the adapter's own base
    patterns = ("config.json", "model*.safetensors*") if is_peft(model) else ("adapter_config.json", "adapter_model.*")
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        path.unlink()


def _with_stop_ids(own: Any, stop_ids: Sequence[int]) -> Any:
    config = copy.deepcopy(own)
    try:
        config.validate(strict=True)
    except ValueError:  # many published configs contradict themselves, and transformers refuses to save those
        fields = ("bos_token_id", "decoder_start_token_id")
        config = GenerationConfig(**{field: getattr(own, field) for field in fields})
    if stop_ids:
        config.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else list(stop_ids)
    return config


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    """Fills `model` from a resumable folder. Nothing is changed unless every trained tensor is there."""
    if is_peft(model):
        _load_adapter(model, folder)
        return
    live = model.state_dict()
    files = sorted(folder.glob("model*.safetensors"))
    shapes = {}
    for file in files:
        with safe_open(file, "pt") as stored:
            shapes.update({name: tuple(stored.get_slice(name).get_shape()) for name in stored.keys()})  # noqa: SIM118
    # Tied tensors are stored once, under any one of their names.
    filled = {live[name].data_ptr() for name in shapes if name in live}
    wrong = [name for name, shape in shapes.items() if name not in live or live[name].shape != shape]
    wrong += [name for name, w in model.named_parameters() if w.requires_grad and w.data_ptr() not in filled]
    _refuse_if(wrong, folder)
    for file in files:
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118
                live[name].copy_(stored.get_tensor(name))


def _load_adapter(model: Any, folder: Path) -> None:
    import peft

    name = model.active_adapter
    file = folder / ("" if name == "default" else name) / "adapter_model.safetensors"
    stored = load_file(file) if file.exists() else {}
    live = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    _refuse_if([key for key, weight in live.items() if key not in stored or stored[key].shape != weight.shape], folder)
    peft.set_peft_model_state_dict(model, stored, adapter_name=name)


def _refuse_if(wrong: list[str], folder: Path) -> None:
    if wrong:
        raise TrunklineError(
            f"{folder} was written for another model or adapter: {len(wrong)} tensors do not match, such as "
            f"{wrong[0]}. Resume with the model and peft_config that the run began with."
        )
