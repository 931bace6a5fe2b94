"""What a script or a command loads: data, described by TRL's options, and functions named as `file.py:function`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from trunkline.config.options import (
    NonNegative,
    OneOrMore,
    Options,
    PathText,
    Positive,
    UnsupportedOption,
    from_json,
    option,
)
from trunkline.config.unsupported_options import no_effect, refused
from trunkline.errors import TrunklineError, first_line, suggest


def load_function(spec: str, flag: str) -> Callable[..., Any]:
    """Imports `file.py:function`, `package.module:function` or `package.module.function`.

    If the name is that of a class, returns an instance of it. Errors name the option `flag`.
    """
    home, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not home or spec.endswith(".py"):
        raise TrunklineError(f"{flag} {spec}: write it as file.py:function.")
    if home.endswith(".py") and not Path(home).is_file():
        raise TrunklineError(f"{flag} {spec}: there is no file {home}.")
    try:
        module = run_file(Path(home).resolve()) if home.endswith(".py") else _import(home)
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith(Path(home).name)]
        where = f"{home}, line {lines[-1]}," if lines else home
        raise TrunklineError(f"{flag} {spec}: importing {where} raised {first_line(error)}.") from error
    found = getattr(module, name, None)
    if not callable(found):
        names = [own for own, value in vars(module).items() if callable(value)]
        raise TrunklineError(f"{flag} {spec}: {home} has no function {name!r}.{suggest(name, names)}")
    return found() if isinstance(found, type) else found


@cache
def run_file(path: Path) -> ModuleType:
    """Imports a Python file once. As under `python file.py`, the file can import modules from its own folder."""
    name = path.stem if path.stem not in sys.modules and "." not in path.stem else f"_user_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.path.append(str(path.parent))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


SCRIPT = {
    **no_effect("the model's buffers are never sent between processes", ignore_bias_buffers=False),
    **no_effect(
        "gradient checkpointing gives the same gradient with either setting", gradient_checkpointing_use_reentrant=False
    ),
}


@dataclass(kw_only=True)
class ScriptArguments(Options):
    """Data"""

    unsupported: ClassVar[dict[str, UnsupportedOption]] = SCRIPT
    positional: ClassVar[str] = "dataset_name"

    dataset_name: PathText | None = option(
        None, "Path or Hub name of the data set, for the script to pass to load_dataset."
    )
    dataset_config: str | None = option(None, "Name of the subset (configuration) of the data set to load.")
    dataset_train_split: str | None = option("train", "Name of the split of the data set to train on.")
    dataset_test_split: str | None = option("test", "Name of the split of the data set to evaluate on.")
    dataset_streaming: bool = option(False, "Stream the data set in place of downloading it.")


@dataclass(kw_only=True)
class DatasetConfig(Options):
    """One data set in a mixture"""

    unsupported: ClassVar[dict[str, UnsupportedOption]] = refused(
        "describe each entry with path, name and fraction", id=None, weight=None
    )
    positional: ClassVar[str] = "path"

    path: PathText | None = option(
        None, "Hub name or folder of the data set, or a file format such as json. It is required."
    )
    name: str | None = option(None, "Name of the subset (configuration) of the data set to load.")
    data_dir: PathText | None = option(None, "Folder inside the data set to read the files from.")
    data_files: PathText | list[PathText] | dict[str, Any] | None = option(
        None, "Files of the data set to read: one path, a list of paths, or a mapping from split names to paths."
    )
    split: str | None = option("train", "Name of the split of the data set to read.")
    columns: OneOrMore[str] | None = option(None, "Names of the columns to keep. By default all columns are kept.")
    fraction: NonNegative | None = option(
        None,
        "Relative share of the mixture's rows that comes from this data set. No row is repeated. By default all rows "
        "are used.",
    )

    def conflicts(self) -> Iterator[str]:
        if not self.path:
            yield "Each entry of datasets needs a path."


def _parse_entries(value: Any) -> Any:
    """Turns a list of mappings, or its JSON text, into a list of `DatasetConfig`."""
    value = from_json(value)
    if not isinstance(value, list | None):
        raise ValueError("write it as a list, with a path in each entry")
    entries = [from_json(entry) if str(entry).startswith("{") else entry for entry in value or ()]
    if not all(isinstance(entry, dict | DatasetConfig) for entry in entries):
        raise ValueError("write each entry as 'path: name', with any of name, split, columns and fraction")
    return [DatasetConfig(**{str(k): v for k, v in e.items()}) if isinstance(e, dict) else e for e in entries]


@dataclass(kw_only=True)
class DatasetMixtureConfig(Options):
    """Mixing several data sets"""

    positional: ClassVar[str] = "datasets"

    datasets: Annotated[Any, BeforeValidator(_parse_entries)] = option(
        None,
        "List of data sets to load with load_dataset and join. Each entry has a path, and may have name, data_dir, "
        "data_files, split, columns and fraction.",
    )
    streaming: bool = option(False, "Stream the data sets listed in datasets in place of downloading them.")
    test_split_size: Positive | None = option(
        None,
        "How much of the mixture in datasets to hold out for evaluation: a fraction if it is below 1, and otherwise a "
        "number of rows. By default nothing is held out.",
    )

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        fractions = [entry.fraction for entry in self.datasets]
        if not self.datasets and (self.streaming or self.test_split_size):
            yield (
                "streaming and test_split_size need datasets. For one data set, use dataset_streaming or eval_fraction."
            )
        if set(fractions) - {None} and (None in fractions or not sum(fractions)):
            yield "In datasets, give every entry a fraction or none of them. At least one fraction must be above 0."
        if self.streaming and (self.test_split_size or set(fractions) - {None}):
            yield "fraction and test_split_size need the number of rows, which is not known with streaming."
