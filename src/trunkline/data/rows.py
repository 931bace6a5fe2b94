"""The user's data as plain rows, each of which can say where it came from."""

import io
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trunkline.config.data import DataOptions
from trunkline.errors import TrunklineError, first_line


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    where: str  # such as "train.jsonl, line 7"


def read_rows(source: Any, name: str = "train_dataset") -> list[Row]:
    """From a JSON Lines file, a Hub name, a `datasets.Dataset` or a list of dicts."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        rows = list(_json_lines(path)) if path.is_file() else read_rows(_from_hub(str(source)), str(source))
    elif isinstance(source, Mapping):
        raise TrunklineError(f"{name} is a mapping with keys {list(source)[:5]}. Pass one split, or a list of rows.")
    elif isinstance(source, Sequence) or hasattr(source, "__len__"):
        rows = [_row(values, f"{name}, row {index}") for index, values in enumerate(source)]
    else:
        raise TrunklineError(f"{name} must be a Dataset, a list of dicts or a file, and is {type(source).__name__}.")
    if not rows:
        raise TrunklineError(f"{source if isinstance(source, str | os.PathLike) else name} has no rows.")
    return rows


def _row(values: Any, where: str) -> Row:
    if not isinstance(values, Mapping):
        raise TrunklineError(f"{where}: a row must be an object with a 'prompt', and is {type(values).__name__}.")
    return Row(dict(values), where)


def _json_lines(path: Path) -> Iterator[Row]:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TrunklineError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    for number, line_text in enumerate(io.StringIO(text, newline=None), 1):
        if line_text.strip():
            try:
                yield _row(json.loads(line_text), f"{path}, line {number}")
            except (json.JSONDecodeError, RecursionError) as error:
                raise TrunklineError(
                    f"{path}, line {number}: not JSON ({first_line(error)}). Each line must be one object."
                ) from error


def _from_hub(name: str) -> Any:
    if name.endswith((".jsonl", ".json")) or name.startswith((".", "/")):
        raise TrunklineError(f"There is no file {name}.")
    import datasets

    try:
        return datasets.load_dataset(name, split="train")
    except Exception as error:
        raise TrunklineError(f"{name!r} is neither a file nor a data set on the Hub ({first_line(error)}).") from error


Kind = Literal["sft", "prompt", "preference", "unpaired"]
Transform = Callable[[dict[str, Any]], dict[str, Any]]


class Data:
    def __init__(self, name: str, rows: list[Row], options: DataOptions) -> None:
        self.name, self.streaming, self._rows, self._options = name, False, rows, options
        self.layouts, self.skipped = {"TRL": len(rows)}, 0
        self.skipped_examples: list[str] = []

    def __iter__(self) -> Iterator[Row]:
        self.skipped, self.skipped_examples = 0, []
        return iter(self._rows)

    def indexed(self) -> Sequence[Row]:
        return self._rows

    def reject(self, where: str, cause: str) -> None:
        if not self._options.skip_bad_rows:
            raise TrunklineError(f"{where}: {cause}. Mend the row, or set skip_bad_rows.")
        self.skipped += 1
        self.skipped_examples.append(f"{where}: {cause}")


def open_data(
    source: Any,
    options: DataOptions,
    kind: Kind | None,
    name: str = "train_dataset",
    *,
    transform: Transform | None = None,
) -> Data:
    rows = read_rows(source, name)
    return Data(name, [Row(transform(row.values), row.where) for row in rows] if transform else rows, options)


def open_splits(
    train: Any, eval: Any, options: DataOptions, kind: Kind | None, *, transform: Transform | None = None
) -> tuple[Data, dict[str, Data]]:
    sets = (
        {f"eval_{k}": v for k, v in eval.items()} if isinstance(eval, dict) else {} if eval is None else {"eval": eval}
    )
    return open_data(train, options, kind, transform=transform), {
        key: open_data(source, options, kind, "eval_dataset", transform=transform) for key, source in sets.items()
    }
