"""Rows as ms-swift reads them: every prompt is a chat, and `--system` opens those that have no system message."""

from collections.abc import Iterator
from typing import Any

from trunkline.config.data import DataOptions
from trunkline.data.layouts.columns import SYSTEMS, fold
from trunkline.data.rows import Data, Row, open_splits


class WithSystem(Data):
    """`data` as chats, under a system message if there is one. Rows keep their places, and `data` keeps the counts."""

    def __init__(self, data: Data, system: str | None) -> None:
        self._data, self._system = data, system

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_data"), name)

    def in_epoch(self, epoch: int) -> Iterator[Row]:
        for row in self._data.in_epoch(epoch):
            yield Row(row.values | {"prompt": _chat(row.values, self._system)}, row.where)

    def reject(self, where: str, cause: str) -> None:
        self._data.reject(where, cause)


def as_chats(train: Any, held_out: Any, config: DataOptions, system: str | None) -> dict[str, Any]:
    """A trainer's `args`, `train_dataset` and `eval_dataset`."""
    data, evals = open_splits(train, held_out, config, "prompt")
    held = WithSystem(evals["eval"], system) if evals else None
    return {"args": config, "train_dataset": WithSystem(data, system), "eval_dataset": held}


def _chat(row: dict[str, Any], system: str | None) -> list[dict[str, Any]]:
    prompt = row["prompt"]
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    own = (value for name, value in row.items() if fold(name) in SYSTEMS and isinstance(value, str) and value.strip())
    if (text := next(own, system)) and chat[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, *chat]
    return chat
