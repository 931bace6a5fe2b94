"""trlX's folder names in `checkpoint_dir`, as links to trunkline's checkpoints."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from trunkline import distributed
from trunkline._util.disk import writing
from trunkline.compat.trlx.data.configs import TrainConfig
from trunkline.errors import TrunklineError
from trunkline.train.checkpoints import MANIFEST, Checkpoints, manifest

BEST, MODEL = "best_checkpoint", "hf_model"


def checkpoint_to_resume(train: TrainConfig, *, overwrite: bool) -> str | None:
    """Also refuses a `checkpoint_dir` in which this run would replace another's work."""
    checkpoints, resume = Checkpoints(train.checkpoint_dir), train.resume_from_checkpoint
    if foreign := [path.name for path in _named_folders(checkpoints.folder) if not _is_ours(path)]:
        raise TrunklineError(
            f"train.checkpoint_dir={str(train.checkpoint_dir)!r} holds {foreign[0]}, which trunkline did not write. "
            "Choose another checkpoint_dir."
        )
    if isinstance(resume, str | os.PathLike) and (Path(resume) / MODEL / MANIFEST).exists():
        resume = str(Path(resume) / MODEL)
    found = checkpoints.find(resume)
    try:
        if not overwrite:
            checkpoints.check_unused(manifest(found)["run"] if found else None)
    except TrunklineError:
        raise TrunklineError(
            f"train.checkpoint_dir={str(train.checkpoint_dir)!r} holds the checkpoints of an earlier run. Choose "
            f"another checkpoint_dir, go on with train.resume_from_checkpoint={str(train.checkpoint_dir)!r}, or delete "
            "them with train.trainer_kwargs={'overwrite_output_dir': True}."
        ) from None
    return str(found.resolve()) if found else None


class Exports(TrainerCallback):
    """A checkpoint that was written only for being the best goes when a better one comes."""

    def __init__(self, train: TrainConfig) -> None:
        self._checkpoints, self._interval = Checkpoints(train.checkpoint_dir), int(train.checkpoint_interval)
        self._digits, self._best = 1, 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._digits, self._best = len(str(state.max_steps)), state.best_global_step or 0
        self.on_save(args, state, control)  # a kill may have come between a checkpoint and its names

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        distributed.on_first(lambda: self._name(state))

    def _name(self, state: Any) -> None:
        with writing(f"to checkpoint_dir {self._checkpoints.folder}"):
            if state.global_step and self._checkpoints.path(state.global_step).is_dir():
                self._link_latest(state)
            self._remove_stale()

    def _link_latest(self, state: Any) -> None:
        step, checkpoints = state.global_step, self._checkpoints
        if step % self._interval == 0 or step >= state.max_steps:
            for name in {f"checkpoint_{step}", f"checkpoint_{step:0{self._digits}}"}:  # trlX pads the number
                _link(checkpoints.folder / name, checkpoints.path(step))
        if state.best_global_step == step:
            _link(checkpoints.folder / BEST, checkpoints.path(step))
            named = (checkpoints.folder / f"checkpoint_{self._best}").exists()
            if self._best != step and not named and checkpoints.path(self._best).is_dir():
                checkpoints.remove(checkpoints.path(self._best))
            self._best = step

    def _remove_stale(self) -> None:
        """Those whose checkpoint is gone, after `overwrite_output_dir` or `save_total_limit`."""
        live = [manifest(path) for path in self._checkpoints.all()]
        for folder in _named_folders(self._checkpoints.folder):
            if _is_ours(folder) and manifest(folder / MODEL) not in live:
                _unlink(folder)
                if not any(folder.iterdir()):
                    folder.rmdir()


def _named_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if re.fullmatch(rf"checkpoint_[0-9]+|{BEST}", path.name))


def _is_ours(folder: Path) -> bool:
    model = folder / MODEL
    return model.is_symlink() or (model / MANIFEST).exists() or (folder.is_dir() and not any(folder.iterdir()))


def _link(folder: Path, checkpoint: Path) -> None:
    folder.mkdir(exist_ok=True)
    _unlink(folder)
    try:
        (folder / MODEL).symlink_to(Path("..") / checkpoint.name, target_is_directory=True)
    except OSError:  # Windows without the privilege, and some mounts
        shutil.copytree(checkpoint, folder / MODEL, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _unlink(folder: Path) -> None:
    if (model := folder / MODEL).is_symlink():
        model.unlink()
    elif model.exists():
        shutil.rmtree(model)
