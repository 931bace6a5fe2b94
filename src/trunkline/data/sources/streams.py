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


def is_cut_after_shuffling(stream: Any) -> bool:
    """Returns whether `set_epoch` would change which rows it has, as with `shuffle().skip(n)`.

    The rows that `shuffle().take(n)` holds out would then be trained on.
    """
    steps = _steps(stream._ex_iterable) if hasattr(stream, "_ex_iterable") else ()
    cuts = (step for step in steps if type(step).__name__ in ("SkipExamplesIterable", "TakeExamplesIterable"))
    return any(hasattr(step, "shift_rngs") for cut in cuts for step in _steps(cut))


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
