"""Loads a model with its blocks left on disk, so that no rank holds it whole before it is sharded."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from trunkline._util.notices import notice
from trunkline.model.sharding.blocks import blocks_of, placeholder
from trunkline.model.sharding.shards import STORED


def _reads_weights(adapter: Any, skeleton: nn.Module) -> bool:
    """Whether adding this PEFT adapter may need the values of a block's weights, as DoRA and PiSSA do."""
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
    """`load` is `from_pretrained`, whose disk offload finds each tensor in the files and converts any that need it.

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
                standing = nn.Parameter(placeholder(weight.shape, weight.dtype, device), weight.requires_grad)
                setattr(standing, STORED, partial(_read, hook.weights_map, name, converted))
                setattr(module, name, standing)
        if hook is not None:
            hook.offload = False  # or removing it would read the weights in
    remove_hook_from_module(model, recurse=True)
    vars(model).pop("hf_device_map", None)
    return model, report


@contextmanager
def _without_offload_warnings() -> Iterator[None]:
    """Accelerate would tell the user about a device map that they never gave."""

    def keep(record: logging.LogRecord) -> bool:
        return "on the meta device" not in record.getMessage()

    (logger := logging.getLogger("accelerate.big_modeling")).addFilter(keep)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="The following device_map keys")
            yield
    finally:
        logger.removeFilter(keep)


def _read(files: Any, name: str, _: TemporaryDirectory[str]) -> Tensor:
    """The folder lasts for as long as a weight may need it."""
    return files[name]
