"""Cutting an update into micro-batches by a token budget.

A *unit* is the sequences that must share a micro-batch, such as the two sides of a pair. A unit that is
over the budget by itself gets a micro-batch of its own.
"""

from collections.abc import Sequence

from trunkline.sample import Ints, shared_prefix
from trunkline.tree.layout import walk_order


def split_tree(units: Sequence[Sequence[Ints]], budget: int) -> list[list[int]]:
    """Indices of the units in each part. Parts follow the depth-first walk, so only a trunk is repeated."""
    order = walk_order([unit[0] for unit in units])
    alone, added = [], []  # tokens that a unit costs as the first of a part, and after its predecessor
    previous: Sequence[Ints] = ()
    for index in order:
        unit = units[index]
        alone.append(sum(_fresh(sequence, unit[:at]) for at, sequence in enumerate(unit)))
        added.append(sum(_fresh(sequence, [*previous, *unit[:at]]) for at, sequence in enumerate(unit)))
        previous = unit

    parts: list[list[int]] = []
    used = 0
    for index, first, later in zip(order, alone, added, strict=True):
        if parts and (used + later <= budget or later == 0):
            parts[-1].append(index)
            used += later
        else:
            parts.append([index])
            used = first
    return parts


def split_padded(lengths: Sequence[int], rows_per_unit: int, budget: int) -> list[list[int]]:
    """The same for rectangles, where every row costs as much as the longest of its part."""
    parts: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if parts and (len(parts[-1]) + 1) * rows_per_unit * lengths[parts[-1][0]] <= budget:
            parts[-1].append(index)
        else:
            parts.append([index])
    return parts


def _fresh(sequence: Ints, present: Sequence[Ints]) -> int:
    return len(sequence) - max((shared_prefix(sequence, other) for other in present), default=0)
