"""Manages the checkpoint folders of one `output_dir`. Each is written atomically, and verified before use."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from trunkline import distributed
from trunkline._util.files import writing
from trunkline._util.notices import notice, warn
from trunkline.engine.sealed import damage, manifest, write_sealed
from trunkline.engine.state import ENGINE_STATE
from trunkline.errors import TrunklineError

RUN_STATE = "run_state"
AUTO = "auto"  # as `resume_from_checkpoint`: resume from the latest checkpoint, or start anew if there is none


class Checkpoints:
    """The checkpoints in one folder.

    Only a checkpoint with a manifest is ever deleted, and never one that holds a path in `reads`, which are the models
    and data that the run reads.
    """

    def __init__(self, folder: str | Path, keep: int | None = None, reads: Iterable[Path] = ()) -> None:
        self.folder, self.keep, self.reads = Path(folder), keep, tuple(reads)

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def all(self) -> list[Path]:
        """Returns the checkpoints in the order in which they were written. Damaged ones may come first.

        This differs from the order of the steps after a resume from an earlier checkpoint.
        """
        found = [path for path in self.folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
        return sorted(found, key=lambda path: (manifest(path).get("number", 0), step_of(path)))

    def tidy(self) -> None:
        """Cleans up after a save that was killed."""
        for leftover in self.folder.glob(".checkpoint-*"):
            if leftover.suffix == ".old" and not (home := self.folder / leftover.stem[1:]).exists():
                leftover.rename(home)
            elif leftover.suffix in (".tmp", ".old", ".gone"):
                shutil.rmtree(leftover, ignore_errors=True)

    def check_shared(self) -> None:
        """Raises an error unless every rank sees the same folder."""
        mark = self.folder / distributed.run_on_rank0(
            lambda: Path(tempfile.mkdtemp(".tmp", ".checkpoint-", self.folder)).name
        )
        seen = distributed.gather(mark.is_dir())
        distributed.run_on_rank0(mark.rmdir)
        if not all(seen):
            raise TrunklineError(
                f"Rank {seen.index(False)} does not see rank 0's output_dir {self.folder}. All of them write "
                "and read checkpoints, so choose a folder on a file system that all the nodes share."
            )

    def check_unused(self, run_id: str | None = None) -> None:
        """Refuses to train beside the checkpoints of any run but `run_id`."""
        # A step-0 checkpoint that trunkline wrote holds no training, so it does not count.
        others = [path for path in self._of_others(run_id) if step_of(path) or not manifest(path)]
        if not others:
            return
        if manifest(others[-1]):
            raise TrunklineError(
                f"output_dir {self.folder} holds the checkpoints of an earlier run, up to {others[-1].name}. Continue "
                "it with resume_from_checkpoint=True, choose another output_dir, or delete them with "
                "overwrite_output_dir=True."
            )
        raise TrunklineError(
            f"output_dir {self.folder} holds {others[-1].name}, from an earlier run that trunkline cannot resume. "
            "Choose another output_dir, or train beside it with overwrite_output_dir=True."
        )

    def check_reads_survive(self, run_id: str | None) -> None:
        """Raises an error if the run reads from a checkpoint folder that its own checkpoints could replace."""
        for path in self.all():
            if (run_id is None or manifest(path).get("run") != run_id) and self._is_read(path):
                raise TrunklineError(
                    f"{path} holds the model being trained, or another model or data that the run reads, and this "
                    "run's checkpoints would take its place. Change output_dir."
                )

    def remove_others(self, run_id: str | None = None) -> None:
        if ours := list(filter(manifest, self._of_others(run_id))):
            for path in ours:
                self.remove(path)
            notice(f"Deleted the checkpoints of an earlier run in {self.folder}: {_names(ours)}.")
        if foreign := [path for path in self.all() if not manifest(path)]:
            notice(f"Kept in {self.folder}, as nothing shows that trunkline wrote them: {_names(foreign)}.")

    def find(self, wanted: bool | str | os.PathLike[str] | None) -> Path | None:
        """Returns the checkpoint that `resume_from_checkpoint` names.

        For a run's folder, that is the latest usable one.
        """
        if wanted == AUTO:
            wanted = bool(self.all())
            if not wanted:
                notice(f"{self.folder} holds no checkpoint yet, so the run starts from the beginning.")
        if not wanted:
            return None
        run = self if wanted is True else Checkpoints(str(wanted))
        if not run.folder.is_dir():
            raise TrunklineError(f"resume_from_checkpoint: there is no folder {run.folder}.")
        if wanted is not True and not run.all():
            if problem := fault(run.folder):
                raise TrunklineError(f"resume_from_checkpoint: {run.folder} cannot be resumed, because {problem}.")
            return run.folder
        found = sorted(run.all(), key=lambda path: not manifest(path))  # a damaged one may have been the latest
        for path in reversed(found):
            if not (problem := fault(path)):
                return path
            warn(f"Skipping {path}, because {problem}.")
        advice = (
            "To start again, leave that option out and set overwrite_output_dir=True."
            if found
            else f"resume_from_checkpoint={AUTO!r} starts from the beginning when there is none."
        )
        raise TrunklineError(f"resume_from_checkpoint: {run.folder} holds no checkpoint that can be resumed. {advice}")

    def write(self, step: int, run_id: str, fill: Callable[[Path], None]) -> Path:
        """Writes a checkpoint. `fill` runs on every rank, and writes the files."""
        home = self.path(step)
        number = 1 + max((manifest(path).get("number", 0) for path in self.all()), default=0)
        is_ours = bool(manifest(home)) and not self._is_read(home)
        advice = "Earlier checkpoints are kept, and resume_from_checkpoint continues from the last."
        write_sealed(home, fill, {"run": run_id, "number": number}, replace=is_ours, advice=advice)
        return home

    def rotate(self, *kept: Path) -> None:
        """Deletes the oldest checkpoints beyond the limit, but never one of `kept`."""
        spared = {path.name for path in kept}
        older = [path for path in self.all() if path.name not in spared and manifest(path) and not self._is_read(path)]
        excess = max(0, len(older) + len(spared) - self.keep) if self.keep else 0
        for path in older[:excess]:
            self.remove(path)
            notice(f"Deleted {path}, as save_total_limit is {self.keep}.")

    def remove(self, path: Path) -> None:
        doomed = path.with_name(f".{path.name}.gone")
        with writing(f"to {self.folder}, to delete {path.name}"):
            path.rename(doomed)  # so that a kill leaves no half-deleted checkpoint
        shutil.rmtree(doomed, ignore_errors=True)

    def note_later(self, step: int) -> None:
        if later := [path.name for path in self.all() if step_of(path) > step and manifest(path)]:
            notice(f"This run will replace {', '.join(later)} if it saves at those steps again.")

    def _is_read(self, checkpoint: Path) -> bool:
        return any(path.resolve().is_relative_to(checkpoint.resolve()) for path in self.reads)

    def _of_others(self, run_id: str | None) -> list[Path]:
        """Returns the checkpoints of other runs. One too damaged to name its run counts as the resumed run's."""
        return [path for path in self.all() if run_id is None or manifest(path).get("run", run_id) != run_id]


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def fault(checkpoint: Path) -> str | None:
    """Returns why a resume cannot use `checkpoint`, or None."""
    if problem := damage(checkpoint):
        return problem
    files = manifest(checkpoint)["files"]
    if f"{ENGINE_STATE}.json" in files:
        return "it was written by Engine.save_state, and not by a trainer"
    return None if f"{RUN_STATE}.json" in files else "it was saved with save_only_model"


def _names(paths: Iterable[Path]) -> str:
    return ", ".join(path.name for path in paths)
