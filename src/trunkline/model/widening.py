"""Runs a half-precision model in fp32 for a while, without ever holding all its weights in fp32."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trunkline.model.precision import MixedPrecision, is_half, layers_in_4bit
from trunkline.model.sharding.blocks import blocks_of, outside
from trunkline.model.wrappers import base_of, unwrapped


def can_run_in_fp32(model: Any) -> bool:
    """Other quantised layers than bitsandbytes' 4-bit ones round by themselves, or take half precision alone."""
    return not getattr(base_of(model), "is_quantized", False) or bool(layers_in_4bit(model))


@contextmanager
def in_fp32(model: Any) -> Iterator[None]:
    """While open, the model computes in fp32. Only one block at a time has fp32 copies of its weights."""
    halves: dict[Tensor, Tensor] = {}

    def widen(weights: Iterable[Tensor]) -> None:
        for weight in filter(is_half, weights):
            halves[weight], weight.data = weight.data, weight.data.float()

    def restore(weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if weight in halves:
                weight.data = halves.pop(weight)

    def enter(block: nn.Module, _: Any) -> None:
        widen(block.parameters())

    def leave(block: nn.Module, *_: Any) -> None:
        restore(block.parameters())

    blocks = list(blocks_of(model, sharing=True).values())
    # Looking a token up is exact. Smaller tables may be multiplied, as DeBERTa's of relative positions is.
    tokens = len(unwrapped(model.get_input_embeddings()).weight)
    tables = {one.weight for one in model.modules() if isinstance(one, nn.Embedding) and 2 * len(one.weight) > tokens}
    tables -= {unwrapped(head).weight} if (head := base_of(model).get_output_embeddings()) is not None else set()
    with ExitStack() as stack:
        stack.callback(lambda: restore(list(halves)))
        stack.enter_context(MixedPrecision(model).fp32_ends())
        for layer in layers_in_4bit(model):
            stack.callback(setattr, layer, "compute_dtype", layer.compute_dtype)
            layer.compute_dtype = torch.float32
        widen(weight for weight in outside(model, blocks) if weight not in tables)
        for block in blocks:  # inside the hooks that fetch a block's weights from disk or from other ranks
            stack.enter_context(block.register_forward_pre_hook(enter))
            stack.enter_context(block.register_forward_hook(leave, prepend=True, always_call=True))
        yield
