"""Rows as ms-swift reads them: every prompt is a chat, and `--system` opens those that have no system message."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trunkline.config.data import DataOptions
from trunkline.data.layouts.columns import SYSTEMS, fold
from trunkline.data.rows import Data, Row, open_splits
from trunkline.data.survey import known_rows
from trunkline.notices import notice, warn


@dataclass(frozen=True)
class _Chats:
    data: Data
    system: str | None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (row.values | {"prompt": _chat(row.values, self.system)} for row in self.data)


@dataclass(frozen=True)
class _CountedChats(_Chats):
    """Having a length tells a trainer that it is no stream."""

    count: int

    def __len__(self) -> int:
        return self.count


class WithSystem(Data):
    """`data` as chats under a system message. Rows keep their places, and `data` keeps the counts."""

    def __init__(self, data: Data, system: str) -> None:
        self._data, self._system = data, system

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_data"), name)

    def in_epoch(self, epoch: int) -> Iterator[Row]:
        for row in self._data.in_epoch(epoch):
            yield Row(row.values | {"prompt": _chat(row.values, self._system)}, row.where)

    def reject(self, where: str, cause: str) -> None:
        self._data.reject(where, cause)


def as_chats(train: Any, held_out: Any, config: DataOptions, system: str | None) -> dict[str, Any]:
    """A trainer's `args`, `train_dataset` and `eval_dataset`. Sources whose prompts need no change pass as they are."""
    data, evals = open_splits(train, held_out, config, "prompt")
    sets = [data, *evals.values()]
    if not any(one.streaming or _changes(one, system) for one in sets):
        return {"args": config, "train_dataset": train, "eval_dataset": held_out}
    args = copy.copy(config)
    args.columns, args.max_rows, args.eval_fraction = None, None, 0.0  # `sets` have applied them
    first, *others = (_rewritten(one, system) for one in sets)
    return {"args": args, "train_dataset": first, "eval_dataset": others[0] if others else None}


def _changes(data: Data, system: str | None) -> bool:
    return any(_chat(row.values, system) != row.values["prompt"] for row in data)


def _rewritten(data: Data, system: str | None) -> _Chats:
    count = sum(1 for _ in known_rows(data))
    notice(f"{data.name}: {count:,} rows read as chats (layout: {', '.join(data.layouts)}).")
    if data.skipped:
        warn("\n  ".join([f"{data.name}: {data.skipped:,} rows skipped:", *data.skipped_examples]))
    return _Chats(data, system) if data.streaming else _CountedChats(data, system, count)


def _chat(row: dict[str, Any], system: str | None) -> list[dict[str, Any]]:
    prompt = row["prompt"]
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    own = (value for name, value in row.items() if fold(name) in SYSTEMS and isinstance(value, str) and value.strip())
    text = next(own, system)
    return (
        chat if not text or chat[0]["role"] in ("system", "developer") else [{"role": "system", "content": text}, *chat]
    )
