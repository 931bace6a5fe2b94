"""Cutting an update into micro-batches by a token budget.

A *unit* is the sequences that must share a micro-batch, such as the two sides of a pair. A unit that is
over the budget by itself gets a micro-batch of its own.
"""

from collections.abc import Sequence
from itertools import accumulate

from trunkline.tree.layout import walk_order
from trunkline.types import Ints, shared_prefix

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
