"""Fits transformers' tracker callbacks to our runs, and adds a table of the newest completions.

Each trainer gets a run of its own, unless the program has opened one. An evaluation after training joins that run.
"""

import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from transformers import TrainerCallback
from transformers.integrations import integration_utils as stock

from trunkline import distributed
from trunkline._util.files import COMPLETIONS
from trunkline._util.notices import notice, printable, warn
from trunkline.errors import TrunklineError, first_line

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


class _Forgiving:
    name: ClassVar[str]
    _warned = False

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                warn(f"report_to={self.name!r} failed ({first_line(error)}). metrics.jsonl still gets every step.")
            self._warned = True

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise TrunklineError(
                f"report_to={self.name!r} cannot start ({first_line(error)}). Fix that, or train without it."
            ) from error


class _Tracker(_Forgiving, TrainerCallback, ABC):
    """One that cannot start is an error. After that, no fault of a tracker stops the run."""

    def __init__(self, export: Callable[[Path], None]) -> None:
        super().__init__()
        self._export, self._training = export, False
        self._tables: CompletionTables | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        self._training, self._tables = True, CompletionTables(args.output_dir)
        with self._starting():
            self._join(args, state, model)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, model: Any = None, **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        with self._forgiving():
            self._join(args, state, model)
            self._write(args, state, control, logs)
            wanted = getattr(args, "log_completions", False)
            if wanted and self._tables and (table := self._tables.take(args.log_unique_prompts)):
                self._write_table(table, state.global_step)
            if not self._training:
                self._leave(None)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            with self._forgiving():
                self._store_checkpoint(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end(None)

    def on_failure(self, error: BaseException) -> None:
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        if self._training:
            self._training = False
            with self._forgiving():
                self._leave(error)

    @abstractmethod
    def _join(self, args: Any, state: Any, model: Any) -> None:
        """Makes this trainer's run the open one, if it is not."""

    @abstractmethod
    def _leave(self, error: BaseException | None) -> None: ...

    def _write(self, args: Any, state: Any, control: Any, logs: dict[str, float]) -> None:
        super().on_log(args, state, control, logs=logs)

    def _write_table(self, table: Table, step: int) -> None:
        return

    def _store_checkpoint(self, args: Any, state: Any, control: Any) -> None:
        super().on_save(args, state, control)


class TensorBoard(_Tracker, stock.TensorBoardCallback):
    name = "tensorboard"
    logging_dir: str | None
    tb_writer: Any

    def _join(self, args: Any, state: Any, model: Any) -> None:
        if self.tb_writer is not None:
            return
        folder = args.logging_dir or self.logging_dir or os.path.join(args.output_dir, stock.default_logdir())
        self.logging_dir = os.path.expanduser(folder)
        # A resume hides the steps that it will take again.
        resumed = self._training and state.global_step
        self.tb_writer = self._SummaryWriter(self.logging_dir, purge_step=state.global_step + 1 if resumed else None)
        if self._training:
            stock.TensorBoardCallback.on_train_begin(self, args, state, None, model=model)

    def _leave(self, error: BaseException | None) -> None:
        stock.TensorBoardCallback.on_train_end(self, None, None, None)


class WandB(_Tracker, stock.WandbCallback):
    """The run stays open after training, for programs that add to it, until another trainer needs one."""

    name = "wandb"
    _started: ClassVar[Any] = None  # the last run that a trainer opened
    _run: Any = None

    def _join(self, args: Any, state: Any, model: Any) -> None:
        wandb = self._wandb
        if wandb.run is not None and wandb.run is self._run:
            return
        if wandb.run is not None and wandb.run is WandB._started:
            wandb.finish()
        opens = wandb.run is None
        self.setup(args, state, model)
        self._run = wandb.run
        if opens:
            WandB._started = wandb.run

    def _leave(self, error: BaseException | None) -> None:
        if error is not None and self._run is not None and self._run is WandB._started:
            self._run.finish(exit_code=1)

    def _write_table(self, table: Table, step: int) -> None:
        self._run.log({"completions": self._wandb.Table(*table, allow_mixed_types=True), "train/global_step": step})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._log_model.is_enabled:  # transformers would build its own Trainer to save the model
            self._store_model(Path(args.output_dir) / ".wandb-model", args)
        super().on_train_end(args, state, control)

    def _store_model(self, folder: Path, args: Any) -> None:
        with self._forgiving():
            try:
                distributed.run_and_gather(lambda: self._export(folder))
                if args.should_save:
                    named = args.run_name not in (None, args.output_dir)
                    name = f"model-{self._run.name if named else self._run.id}"
                    artifact = self._wandb.Artifact(name, type="model", metadata={"final_model": True})
                    artifact.add_dir(str(folder))
                    self._run.log_artifact(artifact, aliases=["final_model"])
            finally:
                if args.should_save:
                    shutil.rmtree(folder, ignore_errors=True)


class MLflow(_Tracker, stock.MLflowCallback):
    name = "mlflow"
    _started: ClassVar[str | None] = None  # the last run that a trainer opened
    _id: str | None = None

    def _join(self, args: Any, state: Any, model: Any) -> None:
        mlflow, active = self._ml_flow, self._active()
        if active is not None and active == self._id:
            return
        if active is not None and active == MLflow._started:
            mlflow.end_run()
        before = self._active()
        try:
            if self._id:
                mlflow.start_run(self._id, nested=before is not None)
            else:
                self.setup(self._with_stored_params(args), state, model)
        finally:
            if self._active() != before:
                MLflow._started = self._active()
        self._id = self._active()

    def _with_stored_params(self, args: Any) -> Any:
        """A run's params cannot change, and MLflow refuses the whole batch that tries."""
        nested = os.getenv("MLFLOW_NESTED_RUN", "").upper() in stock.ENV_VARS_TRUE_VALUES
        joined = os.getenv("MLFLOW_RUN_ID") or (None if nested else self._active())
        stored, options = self._ml_flow.get_run(joined).data.params if joined else {}, args.to_dict()
        if changed := [name for name, value in options.items() if stored.get(name, str(value)) != str(value)]:
            notice(f"The MLflow run keeps its first values of {', '.join(changed)}.")
        return SimpleNamespace(run_name=args.run_name, to_dict=lambda: options | stored)

    def _active(self) -> str | None:
        run = self._ml_flow.active_run()
        return run and run.info.run_id

    def _leave(self, error: BaseException | None) -> None:
        self._ml_flow.flush_async_logging()
        if self._active() is not None and self._active() == MLflow._started:
            status = "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
            self._ml_flow.end_run(status)

    def _write_table(self, table: Table, step: int) -> None:
        columns, rows = table
        by_column = {name: [row[at] for row in rows] for at, name in enumerate(columns)}
        self._ml_flow.log_table(by_column, f"completions/step-{step}.json")  # adding to one file would rewrite it all

    def _store_checkpoint(self, args: Any, state: Any, control: Any) -> None:
        if self._log_artifacts:
            name = f"checkpoint-{state.global_step}"
            self._ml_flow.log_artifacts(os.path.join(args.output_dir, name), name)

    def __del__(self) -> None:
        """transformers' would end whichever run is open when this is collected, even another trainer's."""


class Trackio(_Tracker, stock.TrackioCallback):
    name = "trackio"
    _run: Any = None

    def _join(self, args: Any, state: Any, model: Any) -> None:
        current = self._trackio.context_vars.current_run
        if self._run is None or current.get() is not self._run:
            name = self._run.name if self._run else args.run_name
            wanted = ("project", "trackio_space_id", "trackio_bucket_id", "hub_private_repo", "to_dict")
            self.setup(SimpleNamespace(run_name=name, **{key: getattr(args, key) for key in wanted}), state, model)
            self._run = current.get()

    def _leave(self, error: BaseException | None) -> None:
        if self._run is not None and self._trackio.context_vars.current_run.get() is self._run:
            self._trackio.finish()

    def _write(self, args: Any, state: Any, control: Any, logs: dict[str, float]) -> None:
        self._run.log(stock.rewrite_logs(logs) | {"train/global_step": state.global_step}, state.global_step)

    def _write_table(self, table: Table, step: int) -> None:
        self._run.log({"completions": self._trackio.Table(*table)}, step)

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        with self._forgiving():
            stock.TrackioCallback.on_train_end(self, args, state, control, model)  # which also freezes a Space
        self._training = False

    def on_push_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """transformers' would publish the local logs, completions included, as a Space."""


def guarded(name: str, callback: Any) -> Any:
    """Builds another of transformers' callbacks, so that it sees no secret and cannot stop a run that has begun."""

    def handler(event: str) -> Callable[..., None]:
        def handle(self: _Forgiving, args: Any, *more: Any, **keywords: Any) -> None:
            with self._starting() if event in ("on_init_end", "on_train_begin") else self._forgiving():
                getattr(callback, event)(self, _without_secrets(args), *more, **keywords)

        return handle

    events = [event for event in vars(TrainerCallback) if event.startswith("on_")]
    own = [event for event in events if getattr(callback, event) is not getattr(TrainerCallback, event)]
    return type(callback.__name__, (_Forgiving, callback), {"name": name} | {event: handler(event) for event in own})()


def _without_secrets(args: Any) -> Any:
    """ClearML's callback reads the fields themselves, and not `to_dict`."""
    shown, plain, args = args.to_dict(), args.with_secrets(), copy(args)
    vars(args).update({name: value for name, value in shown.items() if value != plain[name]})
    return args


CALLBACKS = {tracker.name: tracker for tracker in (TensorBoard, WandB, MLflow, Trackio)}
