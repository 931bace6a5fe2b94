"""Groups examples into packs of about `max_length` tokens.

A pack only decides which rows share a step. No row attends to another, so packing cannot change a row's gradient.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from trunkline.data.store import Examples, distinct_tokens
from trunkline.data.supervised import Example
from trunkline.types import Ints

BLOCK = 1000  # rows packed together, as in TRL


def pack_block(sizes: Sequence[int], limit: int, in_order: bool) -> list[list[int]]:
    """Groups the indices of `sizes` into packs by best-fit decreasing.

    With `in_order`, each row instead goes to the pack in which it would begin if all rows were concatenated.
    """
    packs: list[list[int]] = []
    if in_order:
        numbers = (np.cumsum(sizes) - sizes) // limit
        return [part.tolist() for part in np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(numbers)) + 1)]
    rooms: list[tuple[int, int]] = []  # (free tokens, pack), sorted
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        at = bisect_left(rooms, (sizes[index], 0))
        room, pack = rooms.pop(at) if at < len(rooms) else (limit, len(packs))
        if pack == len(packs):
            packs.append([])
        packs[pack].append(index)
        insort(rooms, (room - sizes[index], pack))
    return packs


class Packs(Sequence[Example]):
    def __init__(self, examples: Examples, order: Ints, limit: int, in_order: bool) -> None:
        members, counts = [], []
        for block in np.split(order, range(BLOCK, len(order), BLOCK)):
            packs = pack_block(examples.sizes[block].tolist(), limit, in_order)
            members.append(block[np.concatenate(packs)])
            counts.append([len(pack) for pack in packs])
        self._examples, self._members = examples, np.concatenate(members)
        self._bounds = np.cumsum(np.concatenate([[0], *counts]))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        members = self._members[self._bounds[index] : self._bounds[index + 1]]
        return [sample for member in members for sample in self._examples[member]]


def pack_stream(examples: Iterable[Example], limit: int, in_order: bool) -> Iterator[Example]:
    examples = iter(examples)
    while block := list(islice(examples, BLOCK)):
        for pack in pack_block([distinct_tokens(example) for example in block], limit, in_order):
            yield [sample for member in pack for sample in block[member]]
