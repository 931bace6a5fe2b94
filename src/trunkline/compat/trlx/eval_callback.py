"""Evaluates, stops and keeps the best checkpoint when trlX would, and uses trlX's metric names."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from transformers import TrainerCallback

from trunkline import distributed
from trunkline._util.notices import notice
from trunkline.compat.trlx import generation
from trunkline.compat.trlx.data.configs import TrainConfig
from trunkline.compat.trlx.generation import continue_ids
from trunkline.compat.trlx.rows import Prompts, Texts, call, check_callable, total
from trunkline.compat.trlx.trainer_classes import journal_of
from trunkline.engine.process import random_state, restore_random_state
from trunkline.engine.sampling import EVALUATING
from trunkline.engine.timing import Stopwatch
from trunkline.errors import TrunklineError
from trunkline.rewards.calling import to_python
from trunkline.train.checkpoints import Checkpoints

SHOWN = 3  # samples printed at each evaluation


@dataclass(frozen=True)
class Evaluation:
    """trlX's evaluation, which samples an output for each prompt and scores it with `reward_fn` and `metric_fn`."""

    method: str
    prompts: Prompts
    texts: Texts
    gen_kwargs: Mapping[str, Any]
    reward_fn: Callable[..., Any] | None
    metric_fn: Callable[..., Any] | None

    def check(self) -> None:
        self.prompts.check()
        if distributed.rank():  # only rank 0 calls the functions
            return
        if self.reward_fn is not None:
            check_callable("reward_fn", self.reward_fn, self.prompts, "tokenizer")
        if self.metric_fn is not None:
            check_callable("metric_fn", self.metric_fn, self.prompts)

    def __call__(self, native: Any) -> dict[str, float]:
        """Returns the metrics. Every evaluation uses the same random numbers, and does not affect training."""
        if not self.prompts:
            return {}
        figures: dict[str, float] = {}
        device = native.args.device
        before = random_state(device)
        try:
            for suffix, setting in generation.sweep(self.gen_kwargs).items():
                figures |= {name + suffix: value for name, value in self._measure(native, setting).items()}
        finally:
            restore_random_state(before, device)
        return figures

    def _measure(self, native: Any, setting: Mapping[str, Any]) -> dict[str, float]:
        watch, stops = Stopwatch(), self.texts.stop_sequences
        with watch("generate"):
            ids = [self.prompts.ids(at) for at in range(len(self.prompts))]
            outputs = continue_ids(native, self.method, ids, setting, (EVALUATING, 0), stops, across_ranks=True)
        return distributed.run_on_rank0(lambda: watch.metrics | self._score(outputs))

    def _score(self, outputs: list[list[int]]) -> dict[str, float]:
        figures: dict[str, float] = {}
        numbers = range(len(self.prompts))
        keywords = self.texts.keywords(self.prompts, numbers, outputs)
        notice("\n".join(["Evaluation samples:", *(f"  {sample!r:.300}" for sample in keywords["samples"][:SHOWN])]))
        if self.reward_fn is not None:
            figures["reward/mean"] = _mean([total(score) for score in self.texts.scores(self.reward_fn, keywords)])
        if self.metric_fn is not None:
            watch = Stopwatch()
            with watch("metric"):
                figures |= _means(call(self.metric_fn, self.texts.keywords(self.prompts, numbers, outputs)))
            figures |= watch.metrics
        return figures


class EvalCallback(TrainerCallback):
    """Evaluates at the start, every `eval_interval` steps and at the end, and stops the run at `total_steps`."""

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
        value = _save_best_metric(self._evaluate())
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
        """Logs `figures`, and restores `should_log`, which logging clears but the step's own metrics still need."""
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


def _save_best_metric(figures: Mapping[str, float]) -> float | None:
    """Returns what `save_best` compares: the mean reward, or else the metric `reward`. A sweep gives its highest."""
    for wanted in ("reward/mean", "metrics/reward"):
        if found := [v for name, v in figures.items() if name.partition("@")[0] == wanted and math.isfinite(v)]:
            return max(found)
    return None


def _mean(scores: list[Any]) -> float:
    return fmean([score for score in scores if score is not None and math.isfinite(score)] or [math.nan])


def _means(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TrunklineError(f"metric_fn must return a dict from names to numbers, but returned {metrics!r:.80}.")
    means = {}
    for name, values in metrics.items():
        try:
            plain = to_python(values)
            means[f"metrics/{name}"] = fmean(map(float, plain if np.iterable(plain) else [plain]))
        except (TypeError, ValueError) as error:
            raise TrunklineError(f"metric_fn returned {values!r:.80} for {name!r}, which must be numbers.") from error
    return means
