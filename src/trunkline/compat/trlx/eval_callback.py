"""When trlX stops, evaluates and keeps a best checkpoint, and what it calls its figures."""

import math
from typing import Any

from transformers import TrainerCallback

from trunkline.compat.trlx.data.configs import TrainConfig
from trunkline.compat.trlx.evaluation import Evaluation, merit
from trunkline.compat.trlx.trainer_classes import journal_of
from trunkline.train.checkpoints import Checkpoints


class Cadence(TrainerCallback):
    def __init__(self, native: Any, train: TrainConfig, evaluation: Evaluation) -> None:
        self._native, self._train, self._evaluation = native, train, evaluation

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.max_steps = min(state.max_steps, int(self._train.total_steps))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 0:  # by now the trackers are open
            self._evaluate()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._add_trlx_names()
        if state.global_step % self._train.eval_interval and state.global_step < state.max_steps:
            return
        value = merit(self._evaluate())
        if self._train.save_best and value is not None and (state.best_metric is None or value > state.best_metric):
            state.best_metric, state.best_global_step = value, state.global_step
            state.best_model_checkpoint = str(Checkpoints(args.output_dir).path(state.global_step))
            control.should_save = True

    def _evaluate(self) -> dict[str, float]:
        native = self._native
        if figures := self._evaluation(native):
            journal_of(native).amend(native.state.global_step, figures)
            self._log(figures)
        return figures

    def _log(self, figures: dict[str, float]) -> None:
        """Logging clears `should_log`, which this step's own figures still need."""
        control = self._native.control
        pending = control.should_log
        self._native.log(figures)
        control.should_log = pending

    def _add_trlx_names(self) -> None:
        journal = journal_of(self._native)
        if "policy/kl" in (step := journal.unreported[-1]):
            more = {"policy/sqrt_kl": math.sqrt(max(step["policy/kl"], 0)), "policy/kl_per_token": step["kl"]}
            step.update(more)
            journal.amend(self._native.state.global_step, more)
