"""Names a run's files, and reads and writes files with clear errors."""

import json
import math
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from safetensors import SafetensorError

from trunkline.errors import TrunklineError, first_line

RUN_FORMAT = 1
CONFIG, METRICS, COMPLETIONS, REPORT = "run_config.json", "metrics.jsonl", "completions.jsonl", "report.html"
# Beside a saved model: ILQL's settings, the stem of its or PPO's heads, and what an adapter needs to know of its base.
GUIDANCE, HEADS, CONFIG_CHANGES, ADAPTER_BASE = "ilql.json", "heads", "base_config_changes.json", "adapter_base"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
DRAFTS = f".*.{'[0-9a-f]' * 32}.draft"  # what a kill in `replace_file` leaves


def replace_file(path: Path, content: bytes) -> None:
    """Whole or not at all, even if another process is doing the same."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


# JSON leaves these as they are, and a terminal or a reader of lines would act on them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def to_json(value: Any, indent: int | None = None) -> str:
    """With a final newline. NaN and infinity become null, arrays lists, and any other object text."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent, default=_strict)
    except (ValueError, TypeError):  # the slower way, for a value that is not finite or a key that is not text
        text = json.dumps(_strict(value), ensure_ascii=False, indent=indent)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _strict(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {_text(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else _text(value)


def _text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


T = TypeVar("T")


@contextmanager
def writing(what: str | Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # tokenizers raises a bare Exception, with Rust's words for the system's error.
        from_rust = type(error) is Exception and re.search(r"\(os error \d+\)", str(error))
        if not (isinstance(error, OSError | SafetensorError) or from_rust):
            raise
        check = "Check the disk's free space and the folder's permissions."
        raise TrunklineError(f"Cannot write {what} ({first_line(error)}). {check} {advice}".strip()) from error


def on_disk(what: str | Path, advice: str, work: Callable[[], T]) -> T:
    """`writing`, for work that is handed to the ranks."""
    with writing(what, advice):
        return work()


def spare_folder(folder: Path) -> Path:
    """A new name in `folder`, for what is moved out of the way."""
    return next(home for number in count(1) if not os.path.lexists(home := folder / f"earlier-{number}"))


def set_aside(folder: Path, names: Sequence[str]) -> Path:
    """Returns where they are now."""
    (home := spare_folder(folder)).mkdir()
    for name in names:
        (folder / name).rename(home / name)
    return home
