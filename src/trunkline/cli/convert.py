"""`trunkline convert`"""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar

from trunkline.cli.flags import parse
from trunkline.config.data import DataOptions
from trunkline.config.options import OneOrMore, PathText, option
from trunkline.data.rows import Data, Kind, Row, open_splits
from trunkline.errors import TrunklineError
from trunkline.notices import notice, warn

# JSON leaves these as they are, and a terminal or a reader of lines would act on them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(kw_only=True)
class ConvertOptions(DataOptions):
    """Converting"""

    aliases: ClassVar[dict[str, str]] = DataOptions.aliases | {"dataset_name": "dataset"}

    dataset: OneOrMore[PathText] | None = option(None, "Files, folders, patterns or Hub names. The flag is optional.")
    kind: Kind | None = option(None, "Give the rows as this kind of training reads them, not in their own layout.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.dataset:
            yield "Name the data to convert, as in: trunkline convert train.csv"


def run(argv: Sequence[str], summary: str) -> None:
    (options,) = parse(_with_dataset_flag(argv), "convert", summary, [ConvertOptions])
    data, held_out = open_splits(options.dataset, None, options, options.kind)
    try:
        _print(data)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    except OSError as error:
        raise TrunklineError(f"The rows cannot be written ({error.strerror}).") from error
    _report(data)
    if held_out:
        notice(f"{_rows(sum(1 for _ in held_out['eval']))} held out by eval_fraction, and not printed.")


def _with_dataset_flag(argv: Sequence[str]) -> list[str]:
    """Sources need no flag before the options, or after one that has its value."""
    sources = list(takewhile(lambda word: not word.startswith("-"), argv))
    flags: list[str] = []
    for word in argv[len(sources) :]:
        last = flags[-1].replace("-", "_") if flags else ""
        is_switch = last in ("__skip_bad_rows", "__dataset_streaming")
        wants_value = last.startswith("__") and "=" not in last
        is_value = word.lower() in ("true", "false", "yes", "no", "1", "0") if is_switch else wants_value
        (flags if word.startswith("-") or is_value else sources).append(word)
    return [*flags, *(["--dataset", *sources] if sources else [])]


def _print(rows: Iterable[Row]) -> None:
    """As UTF-8, whatever the locale."""
    for row in rows:
        try:
            line = json.dumps(row.values, ensure_ascii=False, allow_nan=False, default=_as_text)
        except (ValueError, TypeError):
            line = json.dumps(_strict(row.values), ensure_ascii=False, default=_as_text)
        sys.stdout.buffer.write(_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line).encode() + b"\n")
    sys.stdout.buffer.flush()


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, and only text for keys."""
    if isinstance(value, Mapping):
        return {_as_text(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _report(data: Data) -> None:
    for layout, count in data.layouts.items():
        notice(f"{_rows(count)}: {layout}")
    if data.skipped:
        more = data.skipped - len(data.skipped_examples)
        lines = [f"{_rows(data.skipped)} skipped:", *data.skipped_examples, *([f"and {more:,} more"] if more else [])]
        warn("\n  ".join(lines))


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
