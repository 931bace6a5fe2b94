"""The methods with which a trainer saves its model, writes the model card and uploads to the Hub."""

import os
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from trunkline import distributed
from trunkline._util.files import writing
from trunkline._util.notices import notice, warn
from trunkline._util.output_lock import OutputLock
from trunkline.data.sources.locate import hub_name
from trunkline.engine.engine import Engine
from trunkline.engine.folders import write_model
from trunkline.engine.sealed import MANIFEST, manifest
from trunkline.engine.setup import Setup
from trunkline.errors import TrunklineError, first_line, suggest
from trunkline.model.loading import ModelSource
from trunkline.sharing import card
from trunkline.sharing.card import load_instructions
from trunkline.sharing.uploads import Hub, HubRepository
from trunkline.train.journal import summarise
from trunkline.train.loop import Loop
from trunkline.train.saving import RUN_STATE, TRAINER_STATE, Exporter, Saver


def folders_of(sources: Iterable[ModelSource]) -> list[Path]:
    """Returns the local folders of these models and of their base models."""
    names = [name for source in sources for name in (source.name, source.adapter_base)]
    return [Path(name) for name in names if name and os.path.isdir(name)]


class Saving:
    """The part of `Trainer` that saves and uploads. With sharded weights, call these on every rank."""

    args: Any
    model: Any
    engine: Engine
    _setup: Setup
    _saver: Saver
    _exporter: Exporter
    _loop: Loop
    _hub: Hub
    _lock: OutputLock
    _details = card.Details()

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Writes a folder that `from_pretrained` opens: the model or its adapter, the tokenizer and a model card.

        With `push_to_hub`, it also uploads those files.
        """
        folder = Path(output_dir or self.args.output_dir)
        names = self._write_model(folder)
        if self.args.push_to_hub and not _internal_call:
            self._on_rank0(partial(self._push, folder, names, "Model save", True))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **details: Any,
    ) -> Any:
        """Saves to `output_dir` and uploads. `details` are the arguments of `create_model_card`.

        On rank 0 it returns the commit, or a future of the commit if not `blocking`.
        """
        self._describe(details)
        folder, message = Path(self.args.output_dir), commit_message or "End of training"
        names = self._write_model(folder)
        return self._on_rank0(partial(self._push, folder, names, message, blocking, token, revision, private))

    def create_model_card(
        self, model_name: str | None = None, dataset_name: card.Words = None, tags: card.Words = None, **details: Any
    ) -> None:
        """Writes README.md in `output_dir`. Later saves keep what is given here.

        `details` are transformers' language, license, finetuned_from, tasks, dataset_tags, dataset and dataset_args.
        """
        self._describe({"model_name": model_name, "dataset_name": dataset_name, "tags": tags} | details)
        folder = Path(self.args.output_dir)
        if distributed.rank() == 0 and not self._write_card(folder):
            warn(f"{folder / card.README} was written or edited by hand, and is kept. Delete it to get a new card.")

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Creates the repository, and checks the right to write to it."""
        if distributed.rank() == 0:
            self._hub.open(token, private=private)

    @property
    def hub_model_id(self) -> str | None:
        """The repository's name. It includes the owner once rank 0 has contacted the Hub."""
        return self._hub.repository.id if self._hub.repository else self.args.hub_model_id

    def _check_hub(self) -> None:
        if self.args.push_to_hub:
            distributed.run_on_rank0(self.init_hf_repo)

    def _check_companions_survive(self, folder: Path) -> None:
        """Refuses to save over a model that the run reads, unless that is the model being trained."""
        own = {path.resolve() for path in folders_of([self._setup.source])}
        if folder.resolve() in {path.resolve() for path in folders_of(self._setup.companions)} - own:
            raise TrunklineError(
                f"{folder} holds a reference, value or reward model that this run reads, and the trained model would "
                "replace it. Choose another output_dir."
            )

    def _write_model(self, folder: Path) -> list[str]:
        """Writes the model and its card. On rank 0 it returns the names of the model's files."""
        self._check_companions_survive(folder)
        saver, fill = self._saver, partial(self._exporter, home=folder)
        sharded = self.engine.policy.sharded
        names = write_model(folder, fill, self._base, sharded=sharded, replace=saver.may_replace(folder))
        saver.exported_to.add(folder.resolve())
        self._on_rank0(partial(self._write_card, folder))
        self._lock.release()
        notice(load_instructions(self.model, self._setup.source.origin, folder))
        return names

    def _on_rank0(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on rank 0.

        The other ranks learn of a failure only if the weights are sharded, since otherwise they may not make this call.
        """
        results = []
        if self.engine.policy.sharded:
            distributed.run_on_rank0(lambda: results.append(work()))
        elif distributed.rank() == 0:
            results.append(work())
        return results[0] if results else None

    def _push(self, folder: Path, names: list[str], message: str, blocking: bool, *overrides: Any) -> Any:
        try:
            repository = self._hub.open(*overrides)
        except TrunklineError as error:
            raise TrunklineError(f"{error} The model is safe in {folder}.") from None
        self._write_card(folder)  # now that the repository's full name is known
        self._loop.fire_callback("on_push_begin")
        files, base = {name: folder / name for name in [*names, card.README]}, self._base
        if any(name.endswith("adapter_config.json") for name in names) and not hub_name(base):
            warn("The adapter's base model is not on the Hub, so others cannot load it. trunkline merge folds it in.")
        if blocking:
            return self._hub.upload(repository, folder, files, message, base)
        with writing(f"to {folder}"):
            return self._hub.upload_later(repository, files, message, base)

    def _push_checkpoint(self, repository: HubRepository, checkpoint: Path) -> None:
        names, strategy = list(manifest(checkpoint).get("files", ())), self.args.hub_strategy
        files: dict[str, Path | str] = {
            name: checkpoint / name for name in names if not name.startswith((RUN_STATE, TRAINER_STATE))
        }
        own = Path(self.args.output_dir) / card.README
        files[card.README] = own if own.exists() and not card.is_ours(own) else self._card(checkpoint)
        if strategy != "every_save":
            place = "last-checkpoint" if strategy == "checkpoint" else checkpoint.name
            files |= {f"{place}/{name}": checkpoint / name for name in [*names, MANIFEST]}
        self._loop.fire_callback("on_push_begin")
        self._hub.upload_later(repository, files, f"Training in progress, {checkpoint.name}", self._base)

    @property
    def _base(self) -> str:
        return self._setup.source.adapter_base or self._setup.source.name

    def _describe(self, details: dict[str, Any]) -> None:
        known = [field.name for field in fields(card.Details)]
        if unknown := details.keys() - known:
            name = min(unknown)
            raise TrunklineError(f"A model card has no {name!r}.{suggest(name, known)}")
        self._details = replace(self._details, **{name: v for name, v in details.items() if v is not None})

    def _card(self, folder: Path) -> str:
        name = self.hub_model_id or Path(os.path.abspath(folder)).name
        state, unreported = self._loop.state, summarise(self._loop.journal.unreported)
        history = [*state.log_history, unreported | {"step": state.global_step}]
        return card.compose(self, self._setup.source, self._details, folder, name, history)

    def _write_card(self, folder: Path) -> bool:
        with writing(f"the model card to {folder}"):
            return card.write(folder, self._card(folder))


class Uploads(TrainerCallback):
    """Uploads checkpoints to the Hub in the background, as `hub_strategy` says."""

    def __init__(self, trainer: Saving) -> None:
        self._trainer, self._hub = trainer, trainer._hub
        self._skipped: Path | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._skipped = None
        if args.should_save:
            self._hub.tidy()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (args.push_to_hub and args.should_save) or args.hub_strategy == "end":
            return
        checkpoint = self._trainer._saver.checkpoints.path(state.global_step)
        if self._hub.busy and not args.hub_always_push and args.hub_strategy != "all_checkpoints":
            notice(f"{checkpoint.name} is not uploaded now, because the last upload is still running.")
            self._skipped = checkpoint
        else:
            self._send(checkpoint)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._skipped and args.hub_strategy == "checkpoint":  # the model itself is uploaded in any case
            self._send(self._skipped)

    def _send(self, checkpoint: Path) -> None:
        self._skipped = None
        try:
            self._trainer._push_checkpoint(self._hub.open(), checkpoint)
        except (OSError, TrunklineError) as error:
            warn(f"{checkpoint.name} is not uploaded ({first_line(error)}). Training continues.")
