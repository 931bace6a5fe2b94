"""Loads data sets and TRL's mixtures through `datasets`, which is imported only when it is needed."""

import os
from contextlib import nullcontext
from typing import Any

from trunkline._util import hub
from trunkline._util.notices import notice
from trunkline.config.script import DatasetConfig, DatasetMixtureConfig
from trunkline.data.sources.record import ReadContext, listing
from trunkline.errors import TrunklineError, first_line


def load_from_hub(name: str, subset: str | None, reading: ReadContext) -> Any:
    import datasets

    streaming = reading.options.dataset_streaming and not reading.evaluation
    split = reading.splits[0] if len(reading.splits) == 1 else None
    with hub.reaching(name, "dataset") as obstacle:
        try:
            loaded = datasets.load_dataset(name, subset, split=split, streaming=streaming)
        except Exception as error:  # the library has no common base for its own and the network's errors
            if obstacle and isinstance(error, OSError):
                why = f"{obstacle} dataset_streaming never reads the cache." if streaming else obstacle
                raise TrunklineError(f"Cannot load the data set {name!r}, which is not a file. {why}") from error
            raise TrunklineError(
                f"{name!r} is neither a file nor a data set on the Hub ({first_line(error)}). Check the name, "
                f"dataset_config and {reading.split_option}."
            ) from error
    hub.announce_cached(name, obstacle)
    return loaded if split else choose_split(loaded, name, reading)


def choose_split(splits: Any, name: str, reading: ReadContext) -> Any:
    for split in reading.splits:
        if split in splits:
            return splits[split]
    raise TrunklineError(
        f"{name} has no {reading.splits[0]!r} split, only {listing(splits)}. Choose one with {reading.split_option}."
    )


def get_dataset(mixture_config: DatasetMixtureConfig) -> Any:
    """Loads a mixture as a `DatasetDict` with `train`, and `test` if `test_split_size` is set.

    Every call gives the same rows.
    """
    import datasets

    mixture_config.validate()
    entries, held = mixture_config.datasets, mixture_config.test_split_size
    if not entries:
        raise TrunklineError("datasets is empty. Give it an entry, such as 'path: owner/name'.")
    parts = [_load(entry, mixture_config.streaming) for entry in entries]
    if entries[0].fraction is not None:
        parts = _in_shares(parts, entries)
    try:
        whole = datasets.concatenate_datasets(parts)
    except ValueError as error:
        raise TrunklineError(
            f"The entries of datasets cannot be joined ({first_line(error)}). Keep what they share with columns."
        ) from error
    if held is None:
        return datasets.DatasetDict(train=whole)
    try:
        return whole.train_test_split(held if held < 1 else int(held), seed=0)  # so that ranks and resumes agree
    except ValueError as error:
        raise TrunklineError(f"test_split_size={held:g} cannot divide the mixture's {len(whole):,} rows.") from error


def _load(entry: DatasetConfig, streaming: bool) -> Any:
    import datasets

    place = {"data_dir": entry.data_dir, "data_files": entry.data_files, "split": entry.split or "train"}
    path = str(entry.path)
    is_format = "/" not in path and bool(entry.data_files or entry.data_dir)  # such as json
    with nullcontext() if is_format or os.path.exists(path) else hub.reaching(path, "dataset") as obstacle:
        try:
            loaded = datasets.load_dataset(entry.path, entry.name, streaming=streaming, **place)
            loaded = loaded.select_columns(entry.columns) if entry.columns else loaded
        except Exception as error:  # the library has no common base for its own and the network's errors
            why = f". {obstacle}" if obstacle and isinstance(error, OSError) else f" ({first_line(error)})."
            raise TrunklineError(f"In datasets, {entry.path!r} cannot be loaded{why}") from error
    hub.announce_cached(path, obstacle)
    return loaded


def _in_shares(parts: list[Any], entries: list[Any]) -> list[Any]:
    """Truncates the parts to the largest mixture that has the requested fractions and repeats no row."""
    pairs = list(zip(parts, entries, strict=True))
    scale = min(len(part) / entry.fraction for part, entry in pairs if entry.fraction)
    kept = [part.take(round(entry.fraction * scale)) for part, entry in pairs]
    for (part, entry), some in zip(pairs, kept, strict=True):
        notice(f"fraction={entry.fraction:g} keeps the first {len(some):,} of {len(part):,} rows of {entry.path}.")
    return kept
