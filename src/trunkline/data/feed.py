"""The order in which rows are trained on. The seed decides it, so a checkpoint only needs to store a cursor."""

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
MAX_SORT_WINDOW = 1024  # the most rows that are sorted by length together
SHUFFLE_BUFFER = 1000  # rows in a stream's shuffle buffer, as in `datasets`


@dataclass(frozen=True)
class Cursor:
    """A position in the training data."""

    epoch: int = 0
    offset: int = 0
    checksum: int | None = field(default=None, compare=False)  # a hash of a stream's rows before `offset`
    shuffled: bool = field(default=False, compare=False)  # whether those rows came through the shuffle buffer


class Feed(Protocol[T]):
    cursor: Cursor

    @property
    def per_epoch(self) -> int | None: ...

    @property
    def epoch(self) -> float:
        return self.cursor.epoch + (self.cursor.offset / self.per_epoch if self.per_epoch else 0.0)

    def take(self, count: int) -> list[T]:
        """Returns the next `count` rows, or fewer at the end of an epoch."""
        ...


class ListFeed(Feed[T], Generic[T]):
    """A feed over a sequence, shuffled in each epoch unless `seed` is None.

    An epoch leaves out its last rows so that its length is a multiple of `multiple_of`.
    """

    def __init__(self, items: Sequence[T], seed: int | None, multiple_of: int = 1) -> None:
        self.items, self.seed, self.multiple_of = items, seed, multiple_of
        self.cursor = Cursor()
        self.lengths: Ints | None = None  # if set, each window of the order is sorted, longest row first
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
                window = np.arange(len(order)) // min(len(order) // 4 + 1, MAX_SORT_WINDOW)
                order = order[np.lexsort((-self.lengths[order], window))]
            self._order = epoch, order
        return self._order[1]


class StreamFeed(Feed[T], Generic[T]):
    """A feed over the stream that `start(epoch)` opens. After a resume, it reads the stream again up to the cursor.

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
        self._is_open = False  # whether the stream is open and positioned at the cursor
        self._warned = False

    @property
    def per_epoch(self) -> None:
        return None

    @property
    def cursor(self) -> Cursor:
        return self._cursor

    @cursor.setter
    def cursor(self, cursor: Cursor) -> None:
        """Reads up to `cursor` immediately, so that a resume on changed data fails before it modifies any file."""
        if cursor == self._cursor:
            return
        if cursor.offset:
            self._open(cursor)
        else:
            self._cursor, self._is_open = cursor, False

    def take(self, count: int) -> list[T]:
        if not self._is_open:
            self._open(self._cursor)
        epoch, start = self._cursor.epoch, self._cursor.offset
        self._is_open = False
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
        self._rest = self._start(cursor.epoch)
        self._ahead = []
        self._is_open = False
        # An epoch that began unshuffled stays unshuffled after a resume.
        if self._seed is not None and (cursor.shuffled or not cursor.offset):
            self._rest = shuffled(self._rest, self._seed, cursor.epoch)
            cursor = replace(cursor, shuffled=True)
        checksum = self._checksum(islice(self._rest, cursor.offset), 0)
        if cursor.checksum not in (None, checksum):
            raise TrunklineError(
                f"The stream's first {cursor.offset:,} examples in epoch {cursor.epoch + 1} are not those that the "
                "checkpoint was trained on. Restore them, or set ignore_data_skip=True to restart the data."
            )
        self._cursor = replace(cursor, checksum=checksum)
        self._is_open = True

    def _checksum(self, rows: Iterable[T], checksum: int) -> int:
        for row in rows:
            checksum = xxhash.xxh3_64_intdigest(self._tokens(row), checksum) if self._tokens else 0
        return checksum


def shuffled(rows: Iterator[T], seed: int, epoch: int) -> Iterator[T]:
    """Shuffles a stream through a buffer, in which each new row replaces a random one that is then yielded."""
    generator = np.random.default_rng([seed, epoch])
    buffer = list(islice(rows, SHUFFLE_BUFFER))
    for row in rows:
        place = generator.integers(len(buffer))
        yield buffer[place]
        buffer[place] = row
    yield from (buffer[place] for place in generator.permutation(len(buffer)))
