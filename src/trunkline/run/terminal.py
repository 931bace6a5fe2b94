"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from trunkline import ranks
from trunkline.config.training import TrainingConfig
from trunkline.notices import printable
from trunkline.run.meter import PEAK, RATE

_HEADLINE = (
    "loss",
    "reward",
    "kl",
    "entropy",
    "mean_token_accuracy",
    "accuracy",
    "rewards/accuracies",
    "completions/mean_length",
    "grad_norm",
)


class Terminal:
    def __init__(self, args: TrainingConfig) -> None:
        self.args = args
        self._bar: Progress | None = None
        self._first_step, self._total, self._start = 0, 0, 0.0
        self._completions: Sequence[Mapping[str, Any]] = ()

    @contextmanager
    def showing(self, step: int, total: int) -> Iterator[None]:
        self._first_step, self._total, self._start = step, total, time.monotonic()
        console = Console(stderr=True)
        if ranks.rank() or self.args.disable_tqdm or not (console.is_terminal or console.is_jupyter):
            yield
            return
        columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        try:
            with Progress(*columns, console=console, refresh_per_second=1, redirect_stdout=sys.stdout.isatty()) as bar:
                self._bar = bar
                bar.add_task("", total=total or None, completed=step)
                yield
        finally:
            self._bar = None

    def advance(self, step: int, metrics: Mapping[str, float], completions: Sequence[Mapping[str, Any]]) -> None:
        self._completions = completions or self._completions
        if self._bar:
            headline = _figures({name: metrics[name] for name in _HEADLINE[:2] if name in metrics})
            self._bar.update(self._bar.task_ids[0], completed=step, description=f"{self._left(step)}  {headline}")

    def report(self, step: int, logs: Mapping[str, float]) -> None:
        names = [prefix + name for prefix in ("", "eval_") for name in _HEADLINE if prefix + name in logs]
        place = f"step {step}/{self._total}" if self._total else f"step {step}"
        figures = _figures({name: logs[name] for name in names or logs if name not in (RATE, PEAK)})
        if "train_runtime" in logs and RATE in logs:
            figures += f"  {logs[RATE]:,.0f} tokens/s  peak memory {logs[PEAK]:.1f} GB"
        _say(f"{place}  {figures}  {self._left(step)}".rstrip())
        if getattr(self.args, "log_completions", False):
            self._print_completions()

    def _print_completions(self) -> None:
        shown, self._completions = self._completions, ()
        if self.args.log_unique_prompts:
            shown = list({line["group"]: line for line in shown}.values())
        for line in shown[: self.args.num_completions_to_print]:
            prompt = line["prompt"] if isinstance(line["prompt"], str) else line["prompt"][-1]["content"]
            _say(f"  prompt: {prompt}\n  completion (reward {line['reward']:.4g}): {line['completion']}\n")

    def _left(self, step: int) -> str:
        if not self._first_step < step < self._total:
            return ""
        pace = (time.monotonic() - self._start) / (step - self._first_step)
        return f"{timedelta(seconds=round(pace * (self._total - step)))} left"


def _figures(values: Mapping[str, Any]) -> str:
    shown = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in values.items()}
    return "  ".join(f"{name.removeprefix('completions/')} {value}" for name, value in shown.items())


def _say(text: str) -> None:
    if ranks.rank() == 0:
        print(printable(text), file=sys.stderr, flush=True)
