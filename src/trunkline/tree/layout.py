"""Lays token sequences out as a prefix tree in one flat row, and cuts an update into micro-batches.

Sorting the sequences *is* the depth-first walk: each adds the tokens that follow the prefix it shares
with the one before. Token q then sees token k exactly when k <= q < ends[k].

A *unit* is the sequences that must share a micro-batch, such as the two sides of a pair. A unit that is
over the budget by itself gets a micro-batch of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from trunkline.types import Ints, shared_prefix


@dataclass(frozen=True, eq=False)
class Tree:
    ids: Ints  # [T] each distinct token once
    positions: Ints  # [T] depth
    ends: Ints  # [T] one past the last token of the subtree
    paths: list[Ints]  # for each sequence given, where its tokens lie in the row

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def parents(self) -> Ints:
        """[T] the token before each, or -1."""
        parents = np.full(len(self), -1, dtype=np.int64)
        for path in self.paths:
            parents[path[1:]] = path[:-1]
        return parents


def walk_order(sequences: Sequence[Ints]) -> list[int]:
    """Indices of `sequences` in lexicographic order. Big-endian bytes compare as the numbers do."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes())


def tree_size(sequences: Sequence[Ints]) -> int:
    """The length of their tree, without building it."""
    walk = [sequences[index] for index in walk_order(sequences)]
    return sum(map(len, walk)) - sum(shared_prefix(previous, sequence) for previous, sequence in pairwise(walk))


def build_tree(sequences: Sequence[Ints]) -> Tree:
    empty = np.empty(0, dtype=np.int64)
    ids, positions, paths = [empty], [empty], [empty] * len(sequences)
    ends = np.empty(sum(map(len, sequences)), dtype=np.int64)
    previous, path, size = empty, empty, 0
    for index in walk_order(sequences):
        sequence = sequences[index]
        shared = shared_prefix(previous, sequence)
        fresh = len(sequence) - shared
        path = np.concatenate([path[:shared], np.arange(size, size + fresh)])
        size += fresh
        ends[path] = size
        ids.append(sequence[shared:])
        positions.append(np.arange(shared, len(sequence)))
        paths[index], previous = path, sequence
    return Tree(np.concatenate(ids), np.concatenate(positions), ends[:size], paths)


Share = tuple[int, int]  # which, of how many equal shares of the tokens
WHOLE = (0, 1)


def split_tree(units: Sequence[Sequence[Ints]], budget: int, share: Share = WHOLE) -> list[list[int]]:
    """Indices of the units in each part. Parts follow the depth-first walk, so only a trunk is repeated."""
    order = walk_order([unit[0] for unit in units])
    alone, added = [], []  # tokens that a unit costs as the first of a part, and after its predecessor
    previous: Sequence[Ints] = units[order[-1]] if len(order) > 1 else ()  # every share pays for the common trunk
    for index in order:
        unit = units[index]
        alone.append(sum(_fresh(sequence, unit[:at]) for at, sequence in enumerate(unit)))
        added.append(sum(_fresh(sequence, [*previous, *unit[:at]]) for at, sequence in enumerate(unit)))
        previous = unit

    parts: list[list[int]] = []
    used = 0
    for at in _run_of(added, share):
        if parts and (used + added[at] <= budget or added[at] == 0):
            parts[-1].append(order[at])
            used += added[at]
        else:
            parts.append([order[at]])
            used = alone[at]
    return parts


def split_padded(lengths: Sequence[int], rows_per_unit: int, budget: int, share: Share = WHOLE) -> list[list[int]]:
    """The same for rectangles, where every row costs as much as the longest of its part."""
    parts: list[list[int]] = []
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    for index in (order[at] for at in _run_of([lengths[index] for index in order], share)):
        if parts and (len(parts[-1]) + 1) * rows_per_unit * lengths[parts[-1][0]] <= budget:
            parts[-1].append(index)
        else:
            parts.append([index])
    return parts


def _run_of(costs: Sequence[int], share: Share) -> list[int]:
    """The places in one of several consecutive runs of about equal cost."""
    (number, count), total = share, sum(costs) + 1
    middles = (2 * end - cost for end, cost in zip(accumulate(costs), costs, strict=True))  # doubled, to stay whole
    return [at for at, middle in enumerate(middles) if middle * count // (2 * total) == number]


def _fresh(sequence: Ints, present: Sequence[Ints]) -> int:
    return len(sequence) - max((shared_prefix(sequence, other) for other in present), default=0)
