"""Which rows to evaluate on. Their content decides, so the seed and the order of the rows do not."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

STREAM_ROWS = 10_000  # a stream may be endless, so its hold-out comes from this many first rows


def digest(content: Any) -> int:
    text = json.dumps(content, default=lambda value: type(value).__name__, skipkeys=True)
    return xxhash.xxh3_64_intdigest(text.encode())


class Holdout:
    """Holds `fraction` of the rows, and at least one on each side. Equal rows stay together if that count allows."""

    def __init__(self, digests: Iterable[int], fraction: float) -> None:
        keys = np.fromiter(digests, np.uint64)
        self.total = len(keys)
        self.size = min(max(round(self.total * fraction), 1), self.total - 1)
        self._held, self.straddles = _choose(keys, self.size)
        self.digests = keys[self._held]  # one for each held row

    def holds(self, index: int) -> bool:
        return index < self.total and bool(self._held[index])


def _choose(keys: NDArray[np.uint64], size: int) -> tuple[NDArray[np.bool_], bool]:
    """A mask of `size` rows, and whether a group of equal rows had to be divided."""
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    taken, room = np.zeros(len(sizes), bool), size
    for group, members in enumerate(sizes):
        if not room:
            break
        if members <= room:
            taken[group], room = True, room - members
    held = taken[groups]
    if room:
        held[np.flatnonzero(groups == np.argmin(taken))[:room]] = True
    return held, bool(room)
