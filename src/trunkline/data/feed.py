"""The order in which rows are trained on. It follows from the seed, so a cursor is all that a checkpoint needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Generic, Protocol, TypeVar

import numpy as np
import xxhash

from trunkline._util.notices import warn
from trunkline.errors import TrunklineError, counted
from trunkline.types import Ints

T = TypeVar("T")
LONGEST_STRETCH = 1024
SHUFFLE_BUFFER = 1000  # rows of a stream, as in `datasets`


@dataclass(frozen=True)
class Cursor:
    epoch: int = 0
    offset: int = 0
    checksum: int | None = field(default=None, compare=False)  # of a stream's rows before `offset`
    shuffled: bool = field(default=False, compare=False)  # whether those came through the shuffle buffer


class Feed(Protocol[T]):
    cursor: Cursor

    @property
    def per_epoch(self) -> int | None: ...

    @property
    def epoch(self) -> float:
        return self.cursor.epoch + (self.cursor.offset / self.per_epoch if self.per_epoch else 0.0)

    def take(self, count: int) -> list[T]:
        """The next `count` rows, or fewer at the end of an epoch."""
        ...


class ListFeed(Feed[T], Generic[T]):
    """`seed=None` keeps the given order. An epoch leaves out its last rows, to be a `multiple_of` that many."""

    def __init__(self, items: Sequence[T], seed: int | None, multiple_of: int = 1) -> None:
        self.items, self.seed, self.multiple_of, self.cursor = items, seed, multiple_of, Cursor()
        self.lengths: Ints | None = None  # with these, each stretch of the order is sorted, the longest row first
        self._order: tuple[int, Ints] | None = None

    @property
    def per_epoch(self) -> int:
        return len(self.items) // self.multiple_of * self.multiple_of

    def take(self, count: int) -> list[T]:
        epoch, start = self.cursor.epoch, self.cursor.offset
        end = min(start + count, self.per_epoch)
        self.cursor = Cursor(epoch, end) if end < self.per_epoch else Cursor(epoch + 1, 0)
        return [self.items[index] for index in self._order_of(epoch)[start:end].tolist()]

    def _order_of(self, epoch: int) -> Ints:
        if self._order is None or self._order[0] != epoch or len(self._order[1]) != len(self.items):
            order = np.arange(len(self.items))
            if self.seed is not None:
                order = np.random.default_rng([self.seed, epoch]).permutation(order)
            if self.lengths is not None:
                stretch = np.arange(len(order)) // min(len(order) // 4 + 1, LONGEST_STRETCH)
                order = order[np.lexsort((-self.lengths[order], stretch))]
            self._order = epoch, order
        return self._order[1]


class StreamFeed(Feed[T], Generic[T]):
    """Rows as they come from `start(epoch)`. After a resume it reads the stream again up to the cursor.

    `tokens` gives a row's bytes for the cursor's checksum, which shows whether the stream still gives the same rows.
    With a `seed`, the rows are shuffled.
    """

    def __init__(
        self,
        start: Callable[[int], Iterator[T]],
        drop_last: bool = False,
        tokens: Callable[[T], bytes] | None = None,
        seed: int | None = None,
    ) -> None:
        self._start, self._drop_last, self._tokens, self._seed = start, drop_last, tokens, seed
        self._cursor = Cursor()
        self._rest: Iterator[T] = iter(())
        self._ahead: list[T] = []  # one row, read early to learn whether the epoch has ended
        self._is_open = False  # at the cursor
        self._warned = False

    @property
    def per_epoch(self) -> None:
        return None

    @property
    def cursor(self) -> Cursor:
        return self._cursor

    @cursor.setter
    def cursor(self, cursor: Cursor) -> None:
        """Reads up to `cursor` at once, so that a resume is refused before it has changed any file."""
        if cursor == self._cursor:
            return
        if cursor.offset:
            self._open(cursor)
        else:
            self._cursor, self._is_open = cursor, False

    def take(self, count: int) -> list[T]:
        if not self._is_open:
            self._open(self._cursor)
        epoch, start, self._is_open = self._cursor.epoch, self._cursor.offset, False
        rows = [*self._ahead, *islice(self._rest, count + 1 - len(self._ahead))]
        rows, self._ahead = rows[:count], rows[count:]
        if self._ahead:
            checksum = self._checksum(rows, self._cursor.checksum or 0)
            self._cursor = replace(self._cursor, offset=start + count, checksum=checksum)
            self._is_open = True
            return rows
        self._cursor = Cursor(epoch + 1, 0)
        if len(rows) >= (count if self._drop_last else 1):
            return rows
        if start == 0:
            usable = counted(len(rows), "usable row")
            raise TrunklineError(f"The stream gave {usable} in epoch {epoch + 1}, too few for a step.")
        if rows and not self._warned:
            self._warned = True
            warn(f"dataloader_drop_last leaves out the stream's last {counted(len(rows), 'row')}.")
        return self.take(count)

    def _open(self, cursor: Cursor) -> None:
        self._rest, self._ahead, self._is_open = self._start(cursor.epoch), [], False
        if self._seed is not None and (cursor.shuffled or not cursor.offset):  # an epoch ends as it began
            self._rest, cursor = shuffled(self._rest, self._seed, cursor.epoch), replace(cursor, shuffled=True)
        checksum = self._checksum(islice(self._rest, cursor.offset), 0)
        if cursor.checksum not in (None, checksum):
            raise TrunklineError(
                f"The stream's first {cursor.offset:,} examples in epoch {cursor.epoch + 1} are not those that the "
                "checkpoint was trained on. Restore them, or set ignore_data_skip=True to start the data afresh."
            )
        self._cursor, self._is_open = replace(cursor, checksum=checksum), True

    def _checksum(self, rows: Iterable[T], checksum: int) -> int:
        for row in rows:
            checksum = xxhash.xxh3_64_intdigest(self._tokens(row), checksum) if self._tokens else 0
        return checksum


def shuffled(rows: Iterator[T], seed: int, epoch: int) -> Iterator[T]:
    """Yields a stream's rows through a buffer, in which each new row takes the place of a random one."""
    generator, buffer = np.random.default_rng([seed, epoch]), list(islice(rows, SHUFFLE_BUFFER))
    for row in rows:
        yield buffer[place := generator.integers(len(buffer))]
        buffer[place] = row
    yield from (buffer[place] for place in generator.permutation(len(buffer)))
