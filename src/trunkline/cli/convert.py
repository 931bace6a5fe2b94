"""`trunkline convert`"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import ClassVar

from trunkline._util.files import to_json
from trunkline._util.notices import notice, warn
from trunkline.cli.flags import parse
from trunkline.cli.scoring import Output
from trunkline.config.data import DataOptions
from trunkline.config.idle import RunFacts, warn_idle
from trunkline.config.options import OneOrMore, PathText, option
from trunkline.data.rows import Data, Kind, open_splits
from trunkline.data.sources.locate import file_formats, source_kinds
from trunkline.errors import counted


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
    kinds, formats, is_sft = set(source_kinds(options.dataset)), file_formats(data.files), options.kind in ("sft", None)
    warn_idle(
        options.idle_options(
            RunFacts(train_sources=kinds, eval_sources=(), file_formats=formats, reads_plain_text=is_sft)
        )
    )
    with Output().open() as write:
        for row in data:
            write(to_json(row.values))
        _report(data)
        if held_out:
            notice(f"{counted(sum(1 for _ in held_out['eval']), 'row')} held out by eval_fraction, and not printed.")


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


def _report(data: Data) -> None:
    for layout, count in data.layouts.items():
        notice(f"{counted(count, 'row')}: {layout}")
    if data.skipped:
        more = data.skipped - len(data.skipped_examples)
        lines = [
            f"{counted(data.skipped, 'row')} skipped:",
            *data.skipped_examples,
            *([f"and {more:,} more"] if more else []),
        ]
        warn("\n  ".join(lines))
