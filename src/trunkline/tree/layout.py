"""A prefix tree of token sequences, laid out depth first in one flat row.

Sorting the sequences *is* the depth-first walk: each adds the tokens that follow the prefix it shares
with the one before. Token q then sees token k exactly when k <= q < ends[k].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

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
