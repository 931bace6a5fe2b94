"""Feeds for data whose rows are made afresh in each epoch, as those of a `Dataset` with a transform are."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Generic, TypeVar

from trunkline._util.notices import warn
from trunkline.data.corpus import Corpus
from trunkline.data.feed import Cursor, Feed
from trunkline.data.rows import Data, Row
from trunkline.data.store import Examples, write_examples
from trunkline.data.survey import trained_part
from trunkline.data.tally import Tally, losses, report
from trunkline.errors import TrunklineError, first_line

T = TypeVar("T")


def feed_by_epoch(corpus: Corpus[Any], feed_of: Callable[[Sequence[Any]], Feed[T]]) -> Feed[T]:
    """`feed_of` puts one epoch's items in order. Most data has the same items in every epoch, and so one feed."""
    first = feed_of(corpus.items)
    return _EpochFeed(first, lambda epoch: feed_of(items_in(corpus, epoch))) if corpus.survey.data.redrawn else first


def items_in(corpus: Corpus[T], epoch: int) -> Sequence[T]:
    """Checks and encodes a later epoch's rows as the first one's were, and reports any that it loses."""
    data = corpus.survey.data
    if not (epoch and data.redrawn):
        return corpus.items
    survey = copy(corpus.survey)
    survey.data = _InEpoch(data, epoch)
    if isinstance(corpus.items, Examples):
        items = _stored((tally := Tally()).encode(data, survey.data, corpus.encoder))
    else:
        drawn = Corpus.of(survey, corpus.encoder, corpus.limit)
        items, tally = drawn.items, drawn.tally
    if not len(items):
        raise TrunklineError(f"{data.name} has no row left to train on in epoch {epoch + 1}.")
    survey.skipped, survey.skipped_examples = data.skipped, data.skipped_examples
    if losses(survey, tally) and tally.outcomes != corpus.tally.outcomes:
        warn("\n".join([f"In epoch {epoch + 1}:", *report(survey, tally, corpus.limit)]))
    return items


def varies(data: Data) -> bool:
    """Whether the second epoch has other rows than the first."""

    def checksum(epoch: int) -> list[int]:
        return [hash(trained_part(row.values)) for row in data.in_epoch(epoch)]

    return data.redrawn and checksum(0) != checksum(1)


def _stored(examples: Iterator[Any]) -> Sequence[Any]:
    """Keeps them in a file that goes when they do. The token cache would only fill with rows that never return."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            write_examples(Path(scratch), examples)
        except OSError as error:
            raise TrunklineError(f"An epoch's tokens cannot be stored ({first_line(error)}). Set TMPDIR.") from error
        return Examples(Path(scratch))


class _InEpoch(Data):
    """Shows one epoch of `data` to code that reads the first. `data` keeps the counts."""

    def __init__(self, data: Data, epoch: int) -> None:
        self._data, self._epoch = data, epoch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_data"), name)

    def __iter__(self) -> Iterator[Row]:
        return self._data.in_epoch(self._epoch)

    def reject(self, where: str, cause: str) -> None:
        self._data.reject(where, cause)


class _EpochFeed(Feed[T], Generic[T]):
    """Hands each epoch to a feed of its own. The first epoch's length plans the run."""

    def __init__(self, first: Feed[T], later: Callable[[int], Feed[T]]) -> None:
        self._first, self._later, self.cursor = first, later, Cursor()
        self._epoch, self._feed = 0, first

    @property
    def per_epoch(self) -> int | None:
        return self._first.per_epoch

    def take(self, count: int) -> list[T]:
        if (epoch := self.cursor.epoch) != self._epoch:
            self._epoch, self._feed = epoch, self._later(epoch) if epoch else self._first
        self._feed.cursor = self.cursor
        rows = self._feed.take(count)
        self.cursor = self._feed.cursor
        return rows
