"""The order in which rows are trained on. It follows from the seed, so a cursor is all that a checkpoint needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from trunkline.sample import Ints

T = TypeVar("T")


@dataclass(frozen=True)
class Cursor:
    epoch: int = 0
    offset: int = 0


class Feed(Generic[T]):
    """`seed=None` keeps the given order. Each epoch uses its first `per_epoch` rows, by default all."""

    def __init__(self, items: Sequence[T], seed: int | None, per_epoch: int | None = None) -> None:
        self.items, self.seed, self.per_epoch = items, seed, per_epoch or len(items)
        self.cursor = Cursor()
        self._order: tuple[int, Ints] | None = None

    @property
    def epoch(self) -> float:
        return self.cursor.epoch + self.cursor.offset / self.per_epoch

    def take(self, count: int) -> list[T]:
        """The next `count` rows, or fewer at the end of an epoch."""
        epoch, start = self.cursor.epoch, self.cursor.offset
        end = min(start + count, self.per_epoch)
        self.cursor = Cursor(epoch, end) if end < self.per_epoch else Cursor(epoch + 1, 0)
        return [self.items[index] for index in self._order_of(epoch)[start:end].tolist()]

    def _order_of(self, epoch: int) -> Ints:
        if self._order is None or self._order[0] != epoch:
            order = np.arange(len(self.items))
            self._order = (
                epoch,
                order if self.seed is None else np.random.default_rng([self.seed, epoch]).permutation(order),
            )
        return self._order[1]
