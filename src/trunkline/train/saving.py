"""Saves a run to a checkpoint, and restores a run from one."""

import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from trunkline import distributed
from trunkline._util.files import writing
from trunkline._util.notices import notice, warn
from trunkline.config.training import TrainingConfig
from trunkline.engine import folders
from trunkline.engine.engine import Engine
from trunkline.engine.sealed import manifest
from trunkline.engine.storage import load_state, save_state
from trunkline.errors import TrunklineError
from trunkline.model.architecture import base_of
from trunkline.model.identity import Identity, outline
from trunkline.train import migration
from trunkline.train.checkpoints import AUTO, RUN_STATE, Checkpoints
from trunkline.train.journal import RECORD, Journal
from trunkline.train.resume import Provenance, Tokens, check_same_method, check_same_run, why_best_is_void

TRAINER_STATE = "trainer_state.json"
_TRAINED_BY = "_trunkline_run"  # an attribute set on a model: the id of the last run that trained it


@dataclass(frozen=True)
class Stored:
    """The state that a checkpoint holds besides the weights."""

    state: TrainerState
    learner: dict[str, Any]
    progress: dict[str, Any]  # the loop's state, which includes the method's
    rescued: bool  # whether it was saved after an error or a signal


class Exporter:
    """Writes the files of a model folder. A trainer whose folders hold more or other files has a subclass."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __call__(self, folder: Path, home: Path | None = None, *, resumable: bool = False) -> None:
        """Takes the arguments of `Engine.export`."""
        self.engine.export(folder, home, resumable=resumable)


@dataclass
class Saver:
    """Writes one run's checkpoints, and checks and loads the checkpoint that the run resumes from."""

    args: TrainingConfig
    method: str
    engine: Engine
    exporter: Exporter
    fingerprint: str  # of the training data
    tokens: Tokens
    provenance: Provenance
    reads: list[Path]  # the models and data that the run was given
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    saved_step: int | None = None
    identity: Identity | None = None  # of the model that the run began with
    exported_to: set[Path] = field(default_factory=set)  # the folders to which this trainer has saved its model
    _lacks_weights: bool = False  # whether the checkpoint that was resumed holds only some of the adapter

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.args.output_dir, self.args.save_total_limit, self.reads)

    def open(self, resume: bool | str | Path | None, encode_again: Callable[[], None]) -> Stored | None:
        """Claims `output_dir` for this run. For a resume, it loads the weights and returns the rest of the state."""
        folder, self.run_id = distributed.run_on_rank0(partial(self._find, resume))
        if distributed.world_size() > 1:
            self.checkpoints.check_shared()
        self.saved_step = None
        self.identity = Identity.of(self.engine.policy)
        stored = self._load(folder, self.identity, encode_again) if folder else None
        vars(self.engine.policy.model)[_TRAINED_BY] = self.run_id
        distributed.barrier()
        return stored

    def make_room(self, state: TrainerState, stored: Stored | None, resume: bool | str | Path | None) -> None:
        """Deletes or moves what other runs left in `output_dir`. Call it only after every check has passed."""
        folder, asked = self.checkpoints.folder, self.args.overwrite_output_dir
        self.checkpoints.remove_others(self.run_id if stored else None)
        if stored and not stored.rescued and self.checkpoints.all()[-1:] == [self.checkpoints.path(state.global_step)]:
            self._rotate(state)  # a kill may have interrupted the last rotation
        journal, finished = Journal(folder), folders.holds_model(folder)
        journal.move_foreign_files()
        if stored and journal.run_id() == self.run_id:
            return
        # A job that was killed before its first checkpoint is about to write the same logs again.
        journal.clear(keep=not asked and (finished or resume != AUTO))

    def may_replace(self, folder: Path) -> bool:
        """Returns whether a model in `folder` may be replaced: this run saved it, or `overwrite_output_dir` is set."""
        return self.args.overwrite_output_dir or folder.resolve() in self.exported_to

    def _find(self, resume: bool | str | Path | None) -> tuple[Path | None, str]:
        record = {(self.checkpoints.folder / name).resolve() for name in RECORD}
        for path in self.reads:
            if path.resolve() in record:
                raise TrunklineError(f"The run reads {path}, and would write its own log there. Change output_dir.")
        with writing(f"to output_dir {self.args.output_dir}"):
            self.checkpoints.tidy()
            folders.tidy(self.checkpoints.folder)
            Journal(self.checkpoints.folder).tidy()
        folder = self.checkpoints.find(resume)
        run_id = manifest(folder)["run"] if folder else uuid.uuid4().hex
        self.checkpoints.check_reads_survive(run_id if folder else None)
        if not self.args.overwrite_output_dir:
            self.checkpoints.check_unused(run_id if folder else None)
        if folder and Journal(own := self.checkpoints.folder).run_id() == run_id:
            self.exported_to.add(own.resolve())  # any model there was saved by the run that is being resumed
        if not self.may_replace(self.checkpoints.folder):
            folders.check_no_model(self.checkpoints.folder)
        return folder, run_id

    @cached_property
    def _outline(self) -> dict[str, str]:
        return outline(self.engine.policy.model)

    def load_weights(self, folder: Path) -> None:
        self.engine.load_weights(folder, partly=self._lacks_weights)

    def save(
        self, state: TrainerState, progress: dict[str, Any], callbacks: list[Any], *, rescue: bool = False
    ) -> Path:
        """Writes a checkpoint, and returns its folder.

        A `rescue` checkpoint is always resumable. It deletes no earlier checkpoint, since its run may have gone wrong.
        """
        exportable = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        state.stateful_callbacks = {type(callback).__name__: callback.state() for callback in exportable}
        # Only the random generators differ between the ranks.
        first, *others = distributed.gather(progress["random"], "save")
        progress = progress | {"random": first} | ({"other_ranks_random": others} if others else {})

        def fill(folder: Path) -> None:
            self.exporter(folder, self.checkpoints.path(state.global_step), resumable=True)
            if distributed.rank() == 0:
                state.save_to_json(str(folder / TRAINER_STATE))
            if rescue or not self.args.save_only_model:
                run = {"options": self.args.to_dict(), "data": self.fingerprint, "budget": self.engine.policy.budget}
                run |= {"model": self._outline, "method": self.method, "rescued": rescue}
                run |= {"provenance": asdict(self.provenance), "tokens": self.tokens.state()}
                run |= {"identity": self.identity and vars(self.identity)}
                run |= {"balances_experts": bool(self.engine.router_aux_loss_coef)}
                save_state(run | {"learner": self.engine.learner.state(), "progress": progress}, folder / RUN_STATE)

        folder = self.checkpoints.write(state.global_step, self.run_id, fill)
        if not rescue:
            distributed.run_on_rank0(partial(self._rotate, state))
        self.saved_step = state.global_step if rescue or not self.args.save_only_model else None
        return folder

    def _rotate(self, state: TrainerState) -> None:
        latest = self.checkpoints.path(state.global_step)
        self.checkpoints.rotate(latest, Path(state.best_model_checkpoint or latest))

    def _load(self, folder: Path, given: Identity, encode_again: Callable[[], None]) -> Stored:
        run, policy = load_state(folder / RUN_STATE), self.engine.policy
        state = TrainerState.load_from_json(str(folder / TRAINER_STATE))
        check_same_method(self.args, self.method, run)
        self._check_same_model(folder, given, run)
        self.tokens.restore_clock(run.get("tokens"), encode_again)
        self.provenance = replace(self.provenance, items=self.tokens.items)
        check_same_run(self.args, self.fingerprint, self.tokens, self.provenance, run)
        migration.keep_balancing_off(run, self.engine)
        self._lacks_weights = not run.get("identity") and bool(migration.migrate(run, policy, folder))
        self.engine.learner.check_state(run["learner"])
        self.load_weights(folder)
        _carry_best(state, folder, why_best_is_void(self.args, self.provenance, run))
        # The budget decides the order of additions, so keeping it makes a resume equal to the last bit.
        policy.budget = self.args.max_tokens_per_microbatch or run["budget"]
        notice(f"Resuming from {folder}.")
        self.checkpoints.note_later(state.global_step)
        if folder.resolve().parent == self.checkpoints.folder.resolve():
            self.saved_step = state.global_step
        return Stored(state, run["learner"], run["progress"], run.get("rescued", False))

    def _check_same_model(self, folder: Path, given: Identity, run: dict[str, Any]) -> None:
        if run.get("identity"):
            began = Identity(**run["identity"])
            changed = given.differences(began, folder, from_this_run=self._is_from_this_run())
            self.identity = began
        else:
            changed = [f"its {name}" for name in migration.differences(self.engine.policy, run)]
        if changed:
            raise TrunklineError(
                f"{folder} was written for another model or adapter. This one differs in {'; in '.join(changed)}. "
                "Resume with the model and peft_config that the run began with, or with the checkpoint as the model."
            )

    def _is_from_this_run(self) -> bool:
        """Returns whether this run trained the model in memory, or wrote the folder that it was loaded from."""
        model = self.engine.policy.model
        if _TRAINED_BY in vars(model):
            return bool(vars(model)[_TRAINED_BY] == self.run_id)
        name = base_of(model).name_or_path
        return bool(name) and self.run_id in (manifest(Path(name)).get("run"), Journal(Path(name)).run_id())


def _carry_best(state: TrainerState, checkpoint: Path, void: str | None) -> None:
    """Updates the best checkpoint in `state` for a resume.

    The run's folder may have moved. `void` is the reason, if any, why the best score cannot be compared with new ones.
    """
    if not state.best_model_checkpoint:
        return
    stored = Path(state.best_model_checkpoint)
    places, run_id = (checkpoint.resolve().with_name(stored.name), stored), manifest(checkpoint)["run"]
    best = next((path for path in places if manifest(path).get("run") == run_id), None)
    if best is None:
        warn(f"The best checkpoint so far, {stored}, is gone. The next evaluation sets a new best.")
        state.best_model_checkpoint = state.best_global_step = state.best_metric = None
        return
    state.best_model_checkpoint = str(stored if best == stored.resolve() else best)
    if void:
        warn(f"The score of {stored.name} no longer counts, because {void}. The next evaluation sets a new best.")
        state.best_metric = None


def restore_callbacks(callbacks: list[Any], stored: dict[str, Any]) -> None:
    for callback in callbacks:
        for name, value in stored.get(type(callback).__name__, {}).get("attributes", {}).items():
            setattr(callback, name, value)
