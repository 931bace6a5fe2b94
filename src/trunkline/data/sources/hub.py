"""Data sets on the Hugging Face Hub. `datasets` is slow to import, so it waits until one is named."""

from typing import Any

from trunkline._util import hub
from trunkline.data.sources.record import Reading, listing
from trunkline.errors import TrunklineError, first_line


def load_from_hub(name: str, subset: str | None, reading: Reading) -> Any:
    import datasets

    streaming = reading.options.dataset_streaming and not reading.evaluation
    split = reading.splits[0] if len(reading.splits) == 1 else None
    with hub.reaching(name, "dataset") as obstacle:
        try:
            loaded = datasets.load_dataset(name, subset, split=split, streaming=streaming)
        except Exception as error:  # the library has no common base for its own and the network's errors
            if obstacle and isinstance(error, OSError):
                why = f"{obstacle}{' dataset_streaming never reads the cache.' * streaming}"
                raise TrunklineError(f"Cannot load the data set {name!r}, which is no file. {why}") from error
            raise TrunklineError(
                f"{name!r} is neither a file nor a data set that the Hub gives ({first_line(error)}). Check the name, "
                f"dataset_config and {reading.split_option}."
            ) from error
    hub.announce_cached(name, obstacle)
    return loaded if split else choose_split(loaded, name, reading)


def choose_split(splits: Any, name: str, reading: Reading) -> Any:
    for split in reading.splits:
        if split in splits:
            return splits[split]
    raise TrunklineError(
        f"{name} has no {reading.splits[0]!r} split, only {listing(splits)}. Choose one with {reading.split_option}."
    )
