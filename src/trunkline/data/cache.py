"""The token cache: folders named by a hash of all that went into them. Each appears whole, and never changes."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from filelock import FileLock, Timeout

from trunkline._util.files import checksum
from trunkline._util.notices import notice, warn

T = TypeVar("T")
ENTRY = "entry.json"


@dataclass(frozen=True)
class Entry:
    key: str
    about: dict[str, Any]  # empty if it is damaged
    bytes: int


class TokenCache:
    def __init__(self, folder: str | Path | None = None) -> None:
        home = folder or os.environ.get("TRUNKLINE_CACHE") or platformdirs.user_cache_path("trunkline")
        self.folder = Path(home).expanduser() / "tokens"

    def get(self, key: str, write: Callable[[Path], dict[str, Any]], read: Callable[[Path], T]) -> T:
        """Reads the entry, after writing it if need be. `write` returns what a listing should say of it."""
        home = self.folder / key
        if _whole(home):
            with suppress(FileNotFoundError):  # cleared just now
                return read(home)
        with self._locked(key):
            if not _whole(home):  # or another process wrote it while this one waited
                if home.exists():
                    warn(f"The token cache entry {home} is damaged, and is built again.")
                self._write(home, write)
            return read(home)

    def has(self, key: str) -> bool:
        return _whole(self.folder / key)

    def entries(self) -> list[Entry]:
        return [
            Entry(key, _description(self.folder / key).get("about", {}), _size(self.folder / key))
            for key in self._keys()
            if (self.folder / key).is_dir()
        ]

    def clear(self, prefix: str = "") -> int:
        """Removes the entries whose key starts with `prefix`, and any unfinished ones. Returns the bytes freed."""
        freed = 0
        for key in self._keys():
            if key.startswith(prefix):
                with self._locked(key):
                    for path in (self.folder / key, self.folder / f"{key}.tmp"):
                        freed += _size(path)
                        shutil.rmtree(path, ignore_errors=True)
        return freed

    def _keys(self) -> list[str]:
        names = (path.name.removesuffix(".tmp") for path in self.folder.glob("*") if path.is_dir())
        return sorted({name for name in names if re.fullmatch("[0-9a-f]{32}", name)})

    @contextmanager
    def _locked(self, key: str) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / f"{key}.lock")
        try:
            lock.acquire(timeout=2)
        except Timeout:
            notice("Waiting for another process, which is preparing the same rows.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _write(self, home: Path, write: Callable[[Path], dict[str, Any]]) -> None:
        draft = home.with_suffix(".tmp")
        try:
            for old in (draft, home):
                shutil.rmtree(old, ignore_errors=True)
            draft.mkdir()
            about = write(draft)
            files = {path.name: checksum(path) for path in draft.iterdir()}
            (draft / ENTRY).write_text(json.dumps({"about": about, "files": files}, indent=1))
            draft.rename(home)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _description(home: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads((home / ENTRY).read_text()), dict):
            return found
    return {}


def _whole(home: Path) -> bool:
    with suppress(OSError, AttributeError):
        files = _description(home).get("files")
        return bool(files) and all(checksum(home / name) == digest for name, digest in files.items())  # type: ignore[union-attr]
    return False


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*"))
