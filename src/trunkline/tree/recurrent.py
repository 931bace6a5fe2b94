"""Runs a *mixer*, a recurrent or convolutional layer, over a prefix tree.

A mixer reads the tokens of a row in order, so it cannot take the tree's flat row. The tree is cut into *segments*, and
the stock mixer is called on batches of them, parents first. A segment starts from the state in which its parent ended.
Autograd carries the gradient back through those states, and sums it over the children.

A segment that is not worth a call of its own is computed again by each of its children. If no state is handed down at
all, the segments are the whole rows, and the tree is *unfolded*.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trunkline.tree.transfer import indices_to_device
from trunkline.types import Ints

# A shared run of fewer tokens is computed again by each child. Scans work in chunks of 64 tokens or more, so a call
# for so few would cost more than it saves.
MIN_SEGMENT = 32
MAX_PADDING = 1.25  # the largest ratio of a batch's longest segment to its shortest, beyond `MIN_SEGMENT` tokens

State = dict[tuple[str, int, int], Tensor]  # a mixer's [batch, ...] tensors, by kind, layer index and state index
Outputs = list[Tensor | None]  # None stands for an output that does not have one entry for each token
# Runs one stock mixer on [batch, length, ...] inputs, with a cache or without.
Mix = Callable[[Sequence[Tensor], "StateCache | None"], Outputs]
# Runs the mixer with a given number on the [1, T, ...] inputs of one forward pass. It is to mixers what
# `hook.Attention` is to attention layers.
Recurrence = Callable[[int, Mix, Sequence[Tensor]], Outputs]


class StateCache:
    """The part of transformers' `Cache` that mixers use. It replaces tensors and never writes to them, for autograd."""

    def __init__(self, state: State | None = None) -> None:
        self.state: State = dict(state or {})

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("conv", layer_idx, state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: Any
    ) -> Tensor:
        """Returns the [batch, channels, length] `inputs` behind the earlier ones, and keeps the last few."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is not None:
            inputs = torch.cat([earlier, inputs], dim=-1)
        elif inputs.shape[-1] < conv_kernel_size:
            inputs = F.pad(inputs, (conv_kernel_size - inputs.shape[-1], 0))
        self.state["conv", layer_idx, state_idx] = inputs[..., -conv_kernel_size:].clone()
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("recurrent", layer_idx, state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        self.state["recurrent", layer_idx, state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Does nothing, because the tree knows each token's position."""


class Handover(Enum):
    """Where a segment takes over the state of its parent."""

    FORKS = "at the forks of the tree"
    NEVER = "nowhere, so that every segment starts at a root"
    TOKENS = "at every token, for a mixer that can continue from a state by only one token"


@dataclass(frozen=True, eq=False)
class _Segment:
    tokens: Ints
    source: int  # the token whose state it starts from; for a segment that starts at the root r, -1 - r
    level: int  # the number of segments above it
    hands_over: bool  # whether its final state is needed, which padding would spoil

    @property
    def end(self) -> int:
        return int(self.tokens[-1])


class TreeRecurrence:
    """Runs mixers over a forest of T tokens in depth-first order. `parents` is [T], with -1 for a root.

    `wanted` are the tokens whose state `run` returns. With `resumes`, `run` is given a state for each root.
    """

    def __init__(
        self,
        parents: Ints,
        device: torch.device,
        handover: Handover = Handover.FORKS,
        min_segment: int = MIN_SEGMENT,
        wanted: Sequence[int] = (),
        resumes: bool = False,
    ) -> None:
        self._wanted = list(wanted)
        self._calls = _batched(_segments(parents, handover, min_segment, self._wanted), resumes)
        # Two tokens at least: a mixer takes one token for a decoding step, and updates the state in place. Its
        # gradient is then wrong, and gradient checkpointing hides the error that autograd would raise.
        widths = [len(call[0].tokens) if call[0].hands_over else max(2, len(call[0].tokens)) for call in self._calls]
        self._shapes = [(len(call), width) for call, width in zip(self._calls, widths, strict=True)]
        rows = [
            segment.tokens.take(np.arange(width), mode="clip")
            for call, width in zip(self._calls, widths, strict=True)
            for segment in call
        ]
        index = np.concatenate(rows)
        first = np.unique(index, return_index=True)[1]  # padding repeats a token, so its first place is a real one
        self.size = len(index)  # the tokens that each mixer computes
        self._gather, self._scatter = indices_to_device([index, first], device)
        self._last_use = {segment.source: at for at, call in enumerate(self._calls) for segment in call}

    def __call__(self, number: int, mix: Mix, inputs: Sequence[Tensor]) -> Outputs:
        return self.run(mix, inputs)[0]

    def run(
        self, mix: Mix, inputs: Sequence[Tensor], initial: dict[int, State] | None = None
    ) -> tuple[Outputs, list[State]]:
        """Returns a mixer's [1, T, ...] outputs, and the state after each wanted token.

        `initial` maps each root to the state before it. Those states and the returned ones have no batch dimension.
        """
        states = {-1 - root: state for root, state in (initial or {}).items()}
        sizes, wanted, results = [rows * width for rows, width in self._shapes], set(self._wanted), []
        # Gather once and then split, because a gather for each call would allocate a row-sized gradient for each.
        parts = zip(*(one[0].index_select(0, self._gather).split(sizes) for one in inputs), strict=True)
        for at, (call, shape, part) in enumerate(zip(self._calls, self._shapes, parts, strict=True)):
            start = _stacked([states[segment.source] for segment in call]) if call[0].source in states else None
            # Without a cache, a mixer takes the path that it takes in stock training, with any fused kernel.
            cache = StateCache(start) if start or call[0].hands_over else None
            results.append(mix([one.unflatten(0, shape) for one in part], cache))
            if cache and call[0].hands_over:
                rows = {key: tensor.unbind() for key, tensor in cache.state.items()}
                states |= {one.end: {key: rows[key][row] for key in rows} for row, one in enumerate(call)}
            for source in {segment.source for segment in call} - wanted:
                if self._last_use[source] == at:
                    states.pop(source, None)
        return [self._scattered(one) for one in zip(*results, strict=True)], [states[end] for end in self._wanted]

    def _scattered(self, parts: Sequence[Tensor | None]) -> Tensor | None:
        flat = [part.flatten(0, 1) for part in parts if part is not None]
        return torch.cat(flat).index_select(0, self._scatter)[None] if len(flat) == len(parts) else None


def _stacked(states: Sequence[State]) -> State:
    return {key: torch.stack([state[key] for state in states]) for key in states[0]}


def _segments(parents: Ints, handover: Handover, min_segment: int, wanted: Sequence[int]) -> list[_Segment]:
    """Cuts the forest into segments that cover every token."""
    children = np.bincount(parents[parents >= 0], minlength=len(parents))
    is_wanted = np.isin(np.arange(len(parents)), wanted)
    stepwise = handover is Handover.TOKENS
    # In depth-first order, a token with exactly one child is followed by that child.
    ends = np.flatnonzero((children != 1) | is_wanted | stepwise).tolist()
    # For each fork, what its children start from: a source, its level, and the tokens since that source.
    inherited: dict[int, tuple[int, int, Ints]] = {}
    segments, nothing = [], parents[:0]
    for start, end in zip([0, *(end + 1 for end in ends)], ends, strict=False):
        source, level, earlier = inherited.get(int(parents[start]), (-1 - start, 0, nothing))
        tokens = np.concatenate([earlier, np.arange(start, end + 1)])
        worth_it = stepwise or is_wanted[end] or len(tokens) >= min_segment
        cut = bool(children[end] and worth_it) and handover is not Handover.NEVER
        if cut or is_wanted[end] or not children[end]:
            segments.append(_Segment(tokens, source, level, cut or bool(is_wanted[end])))
        inherited[end] = (end, level + 1, nothing) if cut else (source, level, tokens)
    return segments


def _batched(segments: Sequence[_Segment], resumes: bool) -> list[list[_Segment]]:
    """Groups the segments into calls, parents first. The first segment of a call is its longest."""

    def shape(segment: _Segment) -> tuple[int, int]:
        return segment.level, len(segment.tokens)

    def has_state(segment: _Segment) -> bool:
        return resumes or segment.level > 0

    exact = sorted((segment for segment in segments if segment.hands_over), key=shape)
    leaves: list[list[_Segment]] = []
    for leaf in sorted((one for one in segments if not one.hands_over), key=lambda s: (has_state(s), -len(s.tokens))):
        longest = leaves[-1][0] if leaves and has_state(leaves[-1][0]) == has_state(leaf) else None
        if longest and len(longest.tokens) <= MAX_PADDING * len(leaf.tokens) + MIN_SEGMENT:
            leaves[-1].append(leaf)
        else:
            leaves.append([leaf])
    return [*(list(call) for _, call in groupby(exact, key=shape)), *leaves]
