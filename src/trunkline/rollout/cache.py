"""The built-in sampler's KV cache, and attention over it.

Each prompt is stored once. Its lanes attend to that copy in one matrix product, and then each to its own
tokens. Layers are told apart by the order in which they call.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.attention import Decoder
from trunkline.rollout.scheduler import Lane, sibling_ranks
from trunkline.sample import Ints, shared_prefix
from trunkline.tree.attention import LayerSpec, TreeAttention, suits_kernel
from trunkline.tree.hook import Attention
from trunkline.tree.layout import build_tree

GROWTH = 64  # tokens that a lane's storage grows by, at least


class _Store:
    """Keys and values for every layer, each [slots, kv heads, length, D], grown on demand."""

    def __init__(self) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def room(self, layer: int, slots: int, length: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        held = self.layers.get(layer)
        if held is None or held[0].shape[0] < slots or held[0].shape[2] < length:
            old_slots, _, old_length, _ = held[0].shape if held else (0, 0, 0, 0)
            # Zeros, since a NaN in unused memory would survive its attention weight of 0.
            keys, values = (
                like.new_zeros(max(slots, old_slots), like.shape[1], max(length, old_length), like.shape[3])
                for like in (key, value)
            )
            if held:
                keys[:old_slots, :, :old_length], values[:old_slots, :, :old_length] = held
            self.layers[layer] = keys, values
        return self.layers[layer]


class KVCache:
    def __init__(self, device: torch.device, tuned: bool = True) -> None:
        self.device, self.tuned = device, tuned
        self.rows, self.span = 0, 0  # how many rows to make room for, and the most tokens that one can have
        self.prompts, self.own = _Store(), _Store()
        self._stored: dict[int, Ints] = {}  # the prompt in each slot; it stays usable until it is overwritten

    def longest_stored(self, prefix: Ints) -> tuple[int, int]:
        """How many leading tokens of `prefix` some slot already holds, and which slot."""
        return max(((shared_prefix(prefix, ids), slot) for slot, ids in self._stored.items()), default=(0, 0))

    def prefill(self, attention: TreeAttention, slots: Sequence[int], past_slot: int) -> Attention:
        """Attention over a tree of prompts, which stores each in its slot. Its past is in `past_slot`."""
        tree, past, layers = attention.tree, attention.past, count()
        paths = [torch.from_numpy(path).to(self.device) for path in tree.paths]
        self._stored.update((slot, tree.ids[path]) for slot, path in zip(slots, tree.paths, strict=True))

        def attend(query: Tensor, key: Tensor, value: Tensor, spec: LayerSpec) -> Tensor:
            keys, values = self.prompts.room(next(layers), max(slots) + 1, max(map(len, paths)), key, value)
            if past:
                key = torch.cat([keys[None, past_slot, :, :past], key], dim=2)
                value = torch.cat([values[None, past_slot, :, :past], value], dim=2)
            for slot, path in zip(slots, paths, strict=True):
                keys[slot, :, : len(path)], values[slot, :, : len(path)] = key[0][:, path], value[0][:, path]
            return attention(query, key, value, spec)

        return attend

    def resume(self, lanes: dict[int, Lane]) -> Attention:
        """Attention for the tokens that have no KV yet, lane after lane, each in the slot that is its key."""
        layers, counts = count(), [len(lane.tokens) - lane.cached for lane in lanes.values()]
        reserve = self.reserve(max(len(lane.tokens) for lane in lanes.values()))
        chains = [
            TreeAttention(
                build_tree([np.array([*lane.prompt, *lane.tokens])]), len(lane.prompt) + lane.cached, self.tuned
            )
            for lane in lanes.values()
        ]

        def attend(query: Tensor, key: Tensor, value: Tensor, spec: LayerSpec) -> Tensor:
            layer, outputs = next(layers), []
            stores = list(zip(self.prompts.layers[layer], self.own.room(layer, *reserve, key, value), strict=True))
            parts = zip(*(tensor.split(counts, dim=2) for tensor in (query, key, value)), strict=True)
            for (slot, lane), chain, (queries, *fresh) in zip(lanes.items(), chains, parts, strict=True):
                keys, values = (_extended(*store, slot, lane, new) for store, new in zip(stores, fresh, strict=True))
                outputs.append(chain(queries, keys, values, spec))
            return torch.cat(outputs, dim=1)

        return attend

    def reserve(self, length: int) -> tuple[int, int]:
        """The slots and the length to allocate, once some lane has `length` tokens."""
        return self.rows, min(self.span, max(GROWTH, 1 << (length - 1).bit_length()))

    def make_room(self, length: int) -> tuple[int, int]:
        """Grows every layer for lanes of `length` tokens. Returns the slots that there are, and the length to read."""
        slots, reserved = self.reserve(length)
        length = max(length, reserved)
        for layer, pair in self.prompts.layers.items():
            self.own.room(layer, slots, length, *pair)
        return len(self.own.layers[0][0]), length

    def shapes(self) -> list[torch.Size]:
        """The storage moves only when these change."""
        return [keys.shape for store in (self.prompts, self.own) for keys, _ in store.layers.values()]

    def clear(self) -> None:
        self.prompts, self.own, self._stored = _Store(), _Store(), {}

    def copy(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies lanes' own KV between slots. A lane beyond the storage has only just entered, and has none."""
        if not moves or not self.own.layers:
            return
        held = self.own.layers[0][0].shape[0]
        if moves := [move for move in moves if move[0] < held]:
            source, target = torch.tensor(moves, device=self.device).T
            slots = max(self.rows, *(to + 1 for _, to in moves))
            for layer, pair in list(self.own.layers.items()):
                for tensor in self.own.room(layer, slots, 0, *pair):
                    tensor.index_copy_(0, target, tensor.index_select(0, source))

    def decode(self, lanes: Sequence[Lane]) -> Attention:
        """Attention for the newest token of every lane."""
        return _DecodeStep(self, lanes)


def _extended(prompts: Tensor, own: Tensor, slot: int, lane: Lane, fresh: Tensor) -> Tensor:
    """Stores a lane's `fresh` keys or values, and returns all that it has, as [1, kv heads, length, D]."""
    own[slot, :, lane.cached : len(lane.tokens)] = fresh[0]
    return torch.cat([prompts[lane.prompt_slot, :, : len(lane.prompt)], own[slot, :, : len(lane.tokens)]], dim=1)[None]


def attend_lanes(
    query: Tensor,
    prompts: Sequence[Tensor],
    own: Sequence[Tensor],
    grid: tuple[Tensor, Tensor],
    mask: Tensor,
    spec: LayerSpec,
) -> Tensor:
    """[1, heads, B, D] queries over the keys and values of P `prompts` and of B lanes' `own`, to [1, B, heads, D]."""
    (keys, values), (own_keys, own_values), (to_grid, from_grid) = prompts, own, grid
    lanes, kv_heads, _, width = own_keys.shape

    def shared_product(by_lane: Tensor, by_prompt: Tensor) -> Tensor:
        """[B, kv heads, G, X] times each lane's own [kv heads, X, Y] of [P, kv heads, X, Y]."""
        groups, inner = by_lane.shape[2:]
        stacked = by_lane.flatten(0, 1).index_select(0, to_grid).view(len(by_prompt), kv_heads, -1, inner)
        result = (stacked @ by_prompt).view(-1, groups, by_prompt.shape[-1])
        return result.index_select(0, from_grid).view(lanes, kv_heads, groups, -1)

    query = (query[0].transpose(0, 1) * spec.scale).reshape(lanes, kv_heads, -1, width)  # [B, kv heads, G, D]
    scores = torch.cat([shared_product(query, keys.mT), query @ own_keys.mT], dim=-1).float()
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    weights = (scores + mask).softmax(-1).to(values.dtype)
    on_prompt, on_own = weights.split([keys.shape[2], own_keys.shape[2]], dim=-1)
    return (shared_product(on_prompt, values) + on_own @ own_values).view(1, lanes, -1, values.shape[-1])


class _DecodeStep:
    """B lanes, over P prompt slots with up to R lanes each. Each kv head serves G query heads."""

    def __init__(self, cache: KVCache, lanes: Sequence[Lane]) -> None:
        self.cache, self.layers = cache, count()
        self.slot = np.array([lane.prompt_slot for lane in lanes])  # [B]
        self.prompt_length = np.array([len(lane.prompt) for lane in lanes])  # [B]
        self.own_length = np.array([len(lane.tokens) for lane in lanes])  # [B], with the token being fed
        self.rank = np.array(sibling_ranks(lanes))  # [B]
        self.slots, self.siblings = int(self.slot.max()) + 1, int(self.rank.max()) + 1
        self.longest_prompt, self.longest_own = int(self.prompt_length.max()), int(self.own_length.max())
        self.reserve = cache.reserve(self.longest_own)
        self.lane, self.newest = self._tensor(np.arange(len(lanes))), self._tensor(self.own_length - 1)
        self._decoders: dict[int, Decoder] = {}
        self._masks: dict[int | None, Tensor] = {}
        self._grids: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: LayerSpec) -> Tensor:
        layer, (_, kv_heads, lanes, _) = next(self.layers), key.shape
        own_keys, own_values = self.cache.own.room(layer, *self.reserve, key, value)
        in_sight = not spec.window or spec.window >= self.longest_prompt + self.longest_own
        if self.cache.tuned and in_sight and suits_kernel(query, key, value, spec):
            if (group := query.shape[1] // kv_heads) not in self._decoders:
                self._decoders[group] = Decoder(self.slot, self.prompt_length, self.own_length, group)
            prompts = self.cache.prompts.layers[layer]
            return self._decoders[group]((query, key, value), prompts, (own_keys, own_values), spec.scale)
        own_keys[self.lane, :, self.newest] = key[0].transpose(0, 1)
        own_values[self.lane, :, self.newest] = value[0].transpose(0, 1)
        shared = [store[: self.slots, :, : self.longest_prompt] for store in self.cache.prompts.layers[layer]]
        own = [store[:lanes, :, : self.longest_own] for store in (own_keys, own_values)]
        return attend_lanes(query, shared, own, self._grid(kv_heads), self._mask(spec.window), spec)

    def _grid(self, kv_heads: int) -> tuple[Tensor, Tensor]:
        """Indices from [B, kv heads] to [P, kv heads, R] and back. Empty cells repeat lane 0 and are not read."""
        if kv_heads not in self._grids:
            cells = ((self.slot[:, None] * kv_heads + np.arange(kv_heads)) * self.siblings + self.rank[:, None]).ravel()
            owners = np.zeros(self.slots * kv_heads * self.siblings, dtype=np.int64)
            owners[cells] = np.arange(len(cells))
            self._grids[kv_heads] = self._tensor(owners), self._tensor(cells)
        return self._grids[kv_heads]

    def _mask(self, window: int | None) -> Tensor:
        """[B, 1, 1, prompt + own], to add to the scores."""
        if window not in self._masks:
            prompt, own = self.prompt_length[:, None], self.own_length[:, None]
            in_prompt, in_own = np.arange(self.longest_prompt), np.arange(self.longest_own)
            oldest = prompt + own - window if window else 0  # the first position in sight
            visible = np.concatenate(
                [(in_prompt < prompt) & (in_prompt >= oldest), (in_own < own) & (prompt + in_own >= oldest)], axis=1
            )
            self._masks[window] = self._tensor(np.where(visible, 0, -np.inf).astype(np.float32))[:, None, None]
        return self._masks[window]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.cache.device)
