"""Loads, shards and gathers a model's repeated blocks one at a time, so that no rank holds the whole model."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trunkline._util.notices import notice
from trunkline.errors import TrunklineError
from trunkline.model.sharding.shards import STORED, whole


def blocks_of(root: nn.Module, classes: Sequence[str] = (), *, sharing: bool = False) -> dict[str, nn.Module]:
    """Returns the model's blocks by name: the modules of the given `classes`, or else those in its outermost lists.

    A block that shares a weight with another part of the model is included only with `sharing`.
    """

    def walk(module: nn.Module, path: str, in_model: bool) -> Iterator[tuple[str, nn.Module]]:
        in_model = in_model or isinstance(module, PreTrainedModel)
        for name, child in module.named_children():
            listed = in_model and isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
            is_block = type(child).__name__ in classes if classes else listed
            if is_block:
                yield path + name, child
            else:
                yield from walk(child, f"{path}{name}.", in_model)

    found = dict(walk(root, "", False))
    if missing := set(classes) - {type(block).__name__ for block in found.values()}:
        raise TrunklineError(f"transformer_layer_cls_to_wrap: the model has no {', '.join(sorted(missing))}.")
    everywhere = _uses(root)
    return {name: b for name, b in found.items() if _uses(b) and (sharing or _uses(b).items() <= everywhere.items())}


def outside(root: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Parameter]:
    """Returns the weights that are in none of `blocks`: the embeddings, the last norm and the heads."""
    inside = {id(weight) for block in blocks for weight in block.parameters()}
    return [weight for weight in root.parameters() if id(weight) not in inside]


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a tensor of this shape that takes no memory. It is NaN, so that any accidental use is noticed."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(tuple(shape))


def empty_out(weight: Tensor, dtype: torch.dtype | None = None) -> None:
    weight.data = placeholder(weight.shape, dtype or weight.dtype, weight.device)


def read_in(module: nn.Module) -> None:
    """Loads the module's weights that are still on disk into memory, permanently."""
    for weight in module.parameters():
        if hasattr(weight, STORED):
            weight.data = whole(weight).clone()  # a copy, so that it no longer maps the file
            delattr(weight, STORED)


@contextmanager
def reading_through(model: nn.Module) -> Iterator[None]:
    """Inside the context, loads each on-disk block's weights for its forward pass, and drops them afterwards."""

    def read(block: nn.Module, *_: Any) -> None:
        for weight in _on_disk(block):
            weight.data = whole(weight)

    def drop(block: nn.Module, *_: Any) -> None:
        for weight in _on_disk(block):
            empty_out(weight)

    blocks = blocks_of(model) if _on_disk(model) else {}
    with ExitStack() as stack:
        for block in filter(_on_disk, blocks.values()):
            stack.enter_context(block.register_forward_pre_hook(read))
            stack.enter_context(block.register_forward_hook(drop, always_call=True))
        yield


def _on_disk(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if hasattr(weight, STORED)]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def _reads_weights(adapter: Any, skeleton: nn.Module) -> bool:
    """Returns whether adding this PEFT adapter may need the values of a block's weights, as DoRA and PiSSA do."""
    if adapter is None:
        return False
    if adapter.peft_type != "LORA" or adapter.init_lora_weights not in (True, False, "gaussian"):
        return True
    inside = [name for path, block in blocks_of(skeleton).items() for name, _ in block.named_modules(prefix=path)]
    copied = any(name.endswith(tuple(adapter.modules_to_save or ())) for name in inside)
    return bool(copied or adapter.use_dora or adapter.target_parameters or adapter.layer_replication)


def load_lazily(
    load: Callable[..., tuple[Any, Any]], build: Callable[[], Any], device: torch.device, adapter: Any
) -> tuple[Any, Any]:
    """Loads a model with its blocks' weights left on disk, and returns the model and the loading report.

    `load` is `from_pretrained`, whose disk offload finds each tensor in the files and converts any that need it.
    `build` makes the same model from its config.
    """
    from accelerate.hooks import remove_hook_from_module

    with torch.device("meta"):
        skeleton = build()
    if _reads_weights(adapter, skeleton):
        notice("Each rank loads the whole model before it is sharded, because this adapter starts from its weights.")
        return load()
    blocks = tuple(f"{name}." for name in blocks_of(skeleton))
    names = [*skeleton.state_dict(), *dict(skeleton.named_buffers())]
    places = {name: str(device) for name in names if not name.startswith(blocks)}
    places |= {name[:-1]: "disk" for name in blocks}
    converted = TemporaryDirectory(prefix="trunkline-")
    with _without_offload_warnings():
        model, report = load(device_map=places, offload_folder=converted.name)
    if any(name.startswith(blocks) for name in report["missing_keys"]):
        notice("Each rank loads the whole model before it is sharded, because its files lack some weights.")
        return load()
    for module in model.modules():
        hook: Any = getattr(module, "_hf_hook", None)
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.is_meta:
                lazy_weight = nn.Parameter(placeholder(weight.shape, weight.dtype, device), weight.requires_grad)
                setattr(lazy_weight, STORED, partial(_read, hook.weights_map, name, converted))
                setattr(module, name, lazy_weight)
        if hook is not None:
            hook.offload = False  # or removing it would read the weights in
    remove_hook_from_module(model, recurse=True)
    vars(model).pop("hf_device_map", None)
    return model, report


@contextmanager
def _without_offload_warnings() -> Iterator[None]:
    """Silences Accelerate's warnings about a device map that the user never gave."""

    def keep(record: logging.LogRecord) -> bool:
        return "on the meta device" not in record.getMessage()

    logger = logging.getLogger("accelerate.big_modeling")
    logger.addFilter(keep)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="The following device_map keys")
            yield
    finally:
        logger.removeFilter(keep)


def _read(files: Any, name: str, _: TemporaryDirectory[str]) -> Tensor:
    """Reads one weight. The last argument keeps the offload folder alive while a weight may still need it."""
    return files[name]
