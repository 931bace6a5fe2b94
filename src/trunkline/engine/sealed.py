"""Folders that appear whole or not at all, with a manifest by which they are verified before use."""

import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trunkline import distributed
from trunkline._util.files import checksum, on_disk, set_aside
from trunkline._util.notices import warn
from trunkline.errors import TrunklineError

FORMAT = 1
MANIFEST = "manifest.json"
# A resume reads these, so they are checked byte for byte. Users may edit the rest, such as the chat template.
_HASHED = re.compile(r".*(\.safetensors|state\.json)")


def write_sealed(
    home: Path, fill: Callable[[Path], None], facts: dict[str, Any], *, replace: bool, advice: str
) -> None:
    """Has `fill` write the files on every rank, and then moves them to `home` with a manifest that holds `facts`.

    A folder that is already there is deleted if `replace` is set, and moved aside otherwise. `advice` ends an error.
    """
    draft = home.with_name(f".{home.name}.tmp")
    careful = partial(on_disk, home, advice)

    def start() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)

    def seal(name: str) -> str | None:
        _sync(draft / name)
        return _digest(draft / name)

    def file_names() -> list[str]:
        return [path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()]

    try:
        distributed.run_on_rank0(partial(careful, start))
        distributed.run_and_gather(partial(careful, partial(fill, draft)))
        names = distributed.run_on_rank0(file_names)
        digests = distributed.map_sharded(lambda name: careful(partial(seal, name)), names)
        content = {"format": FORMAT, **facts, "files": dict(zip(names, digests, strict=True))}
        distributed.run_on_rank0(partial(careful, partial(_publish, draft, home, content, replace)))
    finally:
        if distributed.rank() == 0:
            shutil.rmtree(draft, ignore_errors=True)


def replaced_path(home: Path) -> Path:
    """Returns where the old folder lies while a new one takes its place, and so where a kill may leave it."""
    return home.with_name(f".{home.name}.old")


def manifest(folder: Path) -> dict[str, Any]:
    """Returns the folder's manifest, or an empty dict if it has none."""
    with suppress(OSError, ValueError):
        found = json.loads((folder / MANIFEST).read_text())
        if isinstance(found, dict) and found.keys() >= {"format", "run", "files"}:
            return found
    return {}


def damage(folder: Path) -> str | None:
    """Returns why the folder cannot be trusted, or None if it is as it was written."""
    if not (found := manifest(folder)):
        return f"it has no readable {MANIFEST}: it is torn, or trunkline did not write it"
    if found["format"] > FORMAT:
        raise TrunklineError(f"{folder} has format {found['format']}, from a later trunkline. Upgrade to resume it.")
    for name, digest in found["files"].items():
        if not (folder / name).is_file():
            return f"it is torn: {name} is missing"
        if digest != _digest(folder / name):
            return f"it is torn: {name} is damaged"
    return None


def _publish(draft: Path, home: Path, content: dict[str, Any], replace: bool) -> None:
    (draft / MANIFEST).write_text(json.dumps(content, indent=1))
    for path in [draft / MANIFEST, *filter(Path.is_dir, draft.rglob("*")), draft]:
        _sync(path)
    replaced = replaced_path(home)
    if home.exists() and not replace:
        warn(f"{home} is not this run's to delete, and has moved to {set_aside(home.parent, [home.name])}.")
    elif home.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        home.rename(replaced)
    draft.rename(home)
    _sync(home.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def _digest(path: Path) -> str | None:
    return checksum(path) if _HASHED.fullmatch(path.name) else None


def _sync(path: Path) -> None:
    if os.name == "posix":  # elsewhere a folder cannot be opened, nor a read-only handle flushed
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
