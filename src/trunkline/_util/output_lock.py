"""Stops two runs from sharing an `output_dir`, with a lock that the system releases when its process dies."""

import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout

from trunkline import distributed
from trunkline._util.files import writing
from trunkline._util.notices import warn
from trunkline.errors import TrunklineError

LOCK = ".lock"
_PROBE_SECONDS = 0.2  # how long a run waits for the lock, since `is_claimed` holds it for an instant
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

_holders: "WeakValueDictionary[Path, OutputLock]" = WeakValueDictionary()  # in this process

if hasattr(os, "register_at_fork"):  # a forked child must not release its parent's lock
    os.register_at_fork(after_in_child=_holders.clear)


class OutputLock:
    """The lock on an output folder. Rank 0 holds it from `take` until `release` or garbage collection.

    Within one process, a new run takes the lock over from an idle run, as when a notebook cell is run again.
    """

    def __init__(self) -> None:
        self._lock = ExitStack()
        self._folder = Path()
        self._busy = False

    @property
    def held(self) -> bool:
        return _holders.get(self._folder) is self

    def take(self, folder: Path) -> None:
        """Creates and locks `folder`. Raises an error if another run is using it."""
        if holder := _holders.get(folder.resolve()):
            holder.release()
            if holder.held:
                raise _in_use(folder)
        self.release()
        with writing(f"to output_dir {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            if _has_locks(folder):
                self._lock.enter_context(_locked(folder))
            else:
                warn(f"The file system of {folder} has no locks, so a second run could write to the same folder.")
        self._folder = folder.resolve()
        _holders[self._folder] = self

    def release(self) -> None:
        """Releases the lock, except inside a `kept` block."""
        if self.held and not self._busy:
            self._lock.close()
            del _holders[self._folder]

    @contextmanager
    def training(self, folder: Path, *, already_started: bool = False) -> Iterator[None]:
        """Takes the lock and keeps it for the block. Every rank must call this.

        With `already_started`, the run took the lock earlier, and this only checks that it still holds it.
        """
        distributed.run_on_rank0(partial(self._check_held if already_started else self.take, folder))
        with self.kept():
            yield

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Prevents the lock from being released or taken over during the block."""
        before, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = before

    def _check_held(self, folder: Path) -> None:
        if not self.held:
            raise TrunklineError(
                f"Another trainer has started in output_dir {folder} since this one's last step. Give each trainer "
                "its own output_dir. save_model can still write this trainer's weights to another folder."
            )


def check_free(folder: Path) -> None:
    """Raises an error if `folder` is read-only or in use by another run.

    It does not create the folder, because a new local folder could shadow a Hub repository of the same name.
    """
    with writing(f"to output_dir {folder}"):
        _has_locks(next(path for path in (folder, *folder.absolute().parents) if path.exists()))
        with visiting(folder):
            pass


def visiting(folder: Path) -> AbstractContextManager[object]:
    """Guards the saving of a model to `folder`. Raises an error if another process is training there."""
    guarded = folder.resolve() not in _holders and (folder / LOCK).exists() and _has_locks(folder)
    return _locked(folder) if guarded else nullcontext()


def is_claimed(folder: Path) -> bool | None:
    """Returns whether a running process holds the folder's lock, or None if that is unknown. Writes nothing."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _has_locks(folder: Path) -> bool:
    """Returns whether the file system of `folder` supports locks.

    Raises OSError if the folder is read-only, where an old lock file would still open. The test does not use filelock,
    which may fall back to a marker file that outlives a killed job.
    """
    with tempfile.TemporaryFile(dir=folder) as probe:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                return False
    return True


def _locked(folder: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / LOCK, thread_local=False).acquire(timeout=_PROBE_SECONDS)
    except Timeout:
        raise _in_use(folder) from None


def _in_use(folder: Path) -> TrunklineError:
    return TrunklineError(
        f"Another run is training in {folder}, or has yet to save its model. Choose another output_dir, or wait "
        "until that run has ended."
    )
