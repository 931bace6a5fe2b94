"""A model's repeated blocks, which are loaded, sharded and gathered one at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trunkline.errors import TrunklineError
from trunkline.model.sharding.shards import STORED, whole


def blocks_of(root: nn.Module, classes: Sequence[str] = (), *, sharing: bool = False) -> dict[str, nn.Module]:
    """Returns the members of a model's outermost lists by default. Those that share a weight count with `sharing`."""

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
    """The weights that are in none of `blocks`: embeddings, the last norm and the heads."""
    inside = {id(weight) for block in blocks for weight in block.parameters()}
    return [weight for weight in root.parameters() if id(weight) not in inside]


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Takes no memory. It is NaN, so that nothing can compute with it unnoticed."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(tuple(shape))


def empty_out(weight: Tensor, dtype: torch.dtype | None = None) -> None:
    weight.data = placeholder(weight.shape, dtype or weight.dtype, weight.device)


def read_in(module: nn.Module) -> None:
    """Brings those of its weights that are still on disk into memory for good."""
    for weight in module.parameters():
        if hasattr(weight, STORED):
            weight.data = whole(weight).clone()  # off the mapped file
            delattr(weight, STORED)


@contextmanager
def reading_through(model: nn.Module) -> Iterator[None]:
    """While open, a block whose weights are on disk has them for the length of its forward."""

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
