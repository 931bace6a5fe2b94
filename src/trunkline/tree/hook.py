"""Plugs our attention into an unmodified model, through transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from trunkline.tree.attention import LayerSpec

Attention = Callable[[Tensor, Tensor, Tensor, LayerSpec], Tensor]

_NAME = "trunkline_tree"
# Models pass these keywords to attention, and they do not change what it computes.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "output_router_logits"}


class Unsupported(Exception):
    """The model's attention uses a feature that tree attention does not support."""


class _Selector(str):
    """The name that selects our function in a model's config. It also carries the attention to run.

    The attention cannot travel as a keyword, because some models drop extra keywords. Every layer reads its config.
    """

    attention: Attention


@contextmanager
def attending(config: PreTrainedConfig, attention: Attention) -> Iterator[None]:
    """Routes the model's attention to `attention`.

    With gradient checkpointing, keep the context open through the backward pass, which runs the layers again.
    """
    selector = _Selector(_NAME)
    selector.attention = attention
    before = config._attn_implementation
    config._attn_implementation = {"": selector}  # the "" key leaves sub-configs, such as a vision tower's, alone
    try:
        yield
    finally:
        config._attn_implementation = {"": before}


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    unknown = [
        name for name, given in extra.items() if name not in _HARMLESS and given is not None and given is not False
    ]
    if unknown:
        raise Unsupported(f"its attention takes {', '.join(unknown)}")
    if attention_mask is not None:
        raise Unsupported("it builds its own attention mask")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise Unsupported("its attention is not causal")
    # Under autocast, the rotary embedding returns fp32 queries and keys, while the values are in half precision.
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    layer = LayerSpec(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, dropout)
    config: Any = module.config
    return config._attn_implementation.attention(query, key, value, layer), None


AttentionInterface.register(_NAME, _dispatch)
