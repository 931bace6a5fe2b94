"""The newest completions of a run, as a table for trackers."""

import json
from pathlib import Path
from typing import Any

from trunkline._util.files import COMPLETIONS
from trunkline._util.notices import printable

Table = tuple[list[str], list[list[Any]]]  # the names of the columns, and the rows


class CompletionTables:
    """Follows `completions.jsonl` from where it now ends."""

    def __init__(self, output_dir: str) -> None:
        self._path = Path(output_dir) / COMPLETIONS
        self._read = self._path.stat().st_size if self._path.exists() else 0

    def take(self, unique_prompts: bool) -> Table | None:
        """The last rollout since the call before, under the columns that TRL logs."""
        lines = self._last_rollout()
        if unique_prompts:
            lines = list({line["group"]: line for line in lines}.values())
        rows = [_row(line) for line in lines]
        columns = list(dict.fromkeys(name for row in rows for name in row))
        return (columns, [[row.get(name) for name in columns] for row in rows]) if rows else None

    def _last_rollout(self) -> list[dict[str, Any]]:
        lines: list[dict[str, Any]] = []
        if not self._path.exists():
            return lines
        with self._path.open("rb") as file:
            file.seek(self._read)
            for line in map(json.loads, file):
                if lines and line["step"] != lines[0]["step"]:
                    lines.clear()
                if not line.get("discarded"):
                    lines.append(line)
            self._read = file.tell()
        return lines


def _row(line: dict[str, Any]) -> dict[str, Any]:
    own = {name: line[name] for name in ("step", "prompt", "completion", "reward", "advantage") if name in line}
    added = line.get("rewards", {}) | line.get("extra", {})
    return {name: _cell(value) for name, value in (own | added | own).items()}


def _cell(value: Any) -> Any:
    """A column keeps one type, so a chat becomes text."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return printable(value) if isinstance(value, str) else value
