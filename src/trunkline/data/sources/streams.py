"""Passes over an `IterableDataset` of `datasets`, which is a tree of steps such as `map`, `shuffle` and `take`."""

from collections.abc import Iterator
from copy import copy
from typing import Any


def own_pass(stream: Any) -> Any:
    """Returns a copy for one pass. Each step keeps its position in itself, so two passes at once would lose rows."""
    if not hasattr(stream, "_ex_iterable"):
        return stream
    stream = copy(stream)
    stream._ex_iterable = _copied(stream._ex_iterable)
    return stream


def epoch_moves_a_cut(stream: Any) -> bool:
    """Returns whether `set_epoch` would change the rows that `skip` or `take` keeps, and so train on held-out ones.

    It seeds a shuffle before the cut anew, and it has a concatenation after the cut make that in each shard.
    """
    for step in _steps(stream._ex_iterable) if hasattr(stream, "_ex_iterable") else ():
        if _is_cut(step) and any(hasattr(source, "shift_rngs") for source in _steps(step)):
            return True
        if type(step).__name__.startswith("VerticallyConcatenated") and any(map(_is_cut, _steps(step))):
            return True
    return False


def _is_cut(step: Any) -> bool:
    return type(step).__name__ in ("SkipExamplesIterable", "TakeExamplesIterable")


def _copied(step: Any) -> Any:
    step = copy(step)
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _copied(step.ex_iterable)
    if hasattr(step, "ex_iterables"):
        step.ex_iterables = [_copied(source) for source in step.ex_iterables]
    return step


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for source in [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ()):
        yield from _steps(source)
