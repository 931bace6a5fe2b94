"""The attention kernels, as functions on fp32 tensors on the CPU. Tensors come as a model hands them over."""

import ctypes
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, get_num_threads

from trunkline.cpu.build import library
from trunkline.cpu.memory import empty
from trunkline.types import Ints

QUERIES = 32  # as in attention.c


class _Tree(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("query", "key", "value", "parents", "ends")),
        *((name, ctypes.c_long) for name in ("tokens", "past", "deepest", "heads", "kv_heads", "width")),
        ("scale", ctypes.c_double),
    )


class _Step(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("order", "starts", "prompt_slot", "prompt_length", "own_length")),
        *((name, ctypes.c_long) for name in ("teams", "longest")),
    )


def fits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """For [1, heads, tokens, width] each."""
    plain = query.is_cpu and query.dtype is key.dtype is value.dtype is torch.float32
    width, group = query.shape[3], query.shape[1] // key.shape[1]
    vector = library().panel_width() // 2
    return plain and width == value.shape[3] and width % vector == 0 and group <= QUERIES


def over_tree(
    query: Tensor, key: Tensor, value: Tensor, parents: Ints, ends: Ints, deepest: int, scale: float
) -> Tensor:
    """[1, queries, heads, width]. The queries are those of the last tokens; with gradients, of all."""
    assert key.shape[2] == len(parents) == len(ends)
    by_token = (tensor.transpose(1, 2).contiguous() for tensor in (query, key, value))
    return _TreeAttention.apply(*by_token, parents, ends, deepest, scale)


def _describe(query: Tensor, key: Tensor, value: Tensor, parents: Ints, ends: Ints, deepest: int, scale: float) -> Any:
    (_, queries, heads, width), (_, tokens, kv_heads, _) = query.shape, key.shape
    addresses = query.data_ptr(), key.data_ptr(), value.data_ptr(), parents.ctypes.data, ends.ctypes.data
    return ctypes.byref(_Tree(*addresses, tokens, tokens - queries, deepest, heads, kv_heads, width, scale))


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *shape: Any) -> Tensor:
        out, log_sums = empty(query.shape), query.new_empty(query.shape[2], query.shape[1])
        tree = _describe(query, key, value, *shape)
        library().tree_attention(tree, out.data_ptr(), log_sums.data_ptr(), get_num_threads())
        ctx.save_for_backward(query, key, value, out, log_sums)
        ctx.shape = shape
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, log_sums = ctx.saved_tensors
        (_, tokens, heads, width), kv_heads, threads = query.shape, key.shape[2], get_num_threads()
        assert tokens == key.shape[1]
        parts = ceil(threads / heads)  # of each head, so that every thread has work
        d_both = query.new_zeros(2, kv_heads, heads // kv_heads * parts, tokens, width)
        d_query = empty(query.shape)
        tensors = out, log_sums, grad.contiguous(), d_query, *d_both
        tree = _describe(query, key, value, *ctx.shape)
        library().tree_attention_backward(tree, *(tensor.data_ptr() for tensor in tensors), parts, threads)
        d_key, d_value = d_both.sum(2).transpose(1, 2)
        return d_query, d_key[None], d_value[None], None, None, None, None


class Decoder:
    """Attention for the newest token of each lane, over its prompt's keys and its own. The arrays are [lanes]."""

    def __init__(self, prompt_slot: Ints, prompt_length: Ints, own_length: Ints, group: int) -> None:
        order = np.argsort(prompt_slot, kind="stable")
        slots = prompt_slot[order]
        place = np.arange(len(slots)) - np.searchsorted(slots, slots)  # among the lanes of its prompt
        starts = np.append(np.flatnonzero(place % (QUERIES // group) == 0), len(slots))
        self._arrays = order, starts, prompt_slot, prompt_length, own_length  # `_step` points into them
        self._longest_own = int(own_length.max())
        longest = max(prompt_length.max(), self._longest_own)
        self._step = ctypes.byref(_Step(*(array.ctypes.data for array in self._arrays), len(starts) - 1, longest))

    def __call__(
        self, fresh: tuple[Tensor, ...], prompts: tuple[Tensor, ...], own: tuple[Tensor, ...], scale: float
    ) -> Tensor:
        """`fresh` is the [1, heads, lanes, width] queries, keys and values. Gives [1, lanes, heads, width].

        `prompts` and `own` hold keys and values as [slots, kv heads, room, width]. The fresh ones go into `own`.
        """
        query, key, value = (tensor.transpose(1, 2).contiguous() for tensor in fresh)
        out, (slots, kv_heads, room, width) = torch.empty_like(query), own[0].shape
        assert query.shape[1] <= slots and self._longest_own <= room and own[0].dtype is torch.float32
        assert prompts[0].is_contiguous() and own[0].is_contiguous()
        library().decode_attention(
            self._step,
            *(tensor.data_ptr() for tensor in (query, key, value, out, *prompts)),
            prompts[0].shape[2],
            *(own[0].data_ptr(), own[1].data_ptr(), room),
            *(query.shape[2], kv_heads, width, scale, get_num_threads()),
        )
        return out
