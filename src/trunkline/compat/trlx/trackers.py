"""Logs to W&B and TensorBoard as trlX does.

The callbacks of transformers would put `train/` before every name, and they take no entity, group or tags.
"""

import importlib.util
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from transformers import TrainerCallback

from trunkline import distributed, errors
from trunkline._util.notices import notice
from trunkline._util.redact import redact
from trunkline.compat.trlx.data.configs import TRLConfig
from trunkline.errors import TrunklineError


class _Tracker(TrainerCallback, ABC):
    def __init__(self, config: TRLConfig) -> None:
        self._config, self._train = config, config.train
        self._sink: Any = None

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._sink is not None:
            self._write(kwargs["logs"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.close()

    def close(self) -> None:
        self._sink = None

    @abstractmethod
    def _write(self, logs: dict[str, float], step: int) -> None: ...


class _WandB(_Tracker):
    """Logs to a W&B run. As in trlX, the run stays open for the program to add to, until the next training begins."""

    _last: ClassVar[Any] = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        train = self._train
        wandb = importlib.import_module("wandb")
        if wandb.run is not None and wandb.run is _WandB._last:
            wandb.finish()  # otherwise `init` returns the old run, which drops every step before its last
        self._sink = _WandB._last = wandb.init(
            project=train.project_name,
            name=train.run_name,
            entity=train.entity_name,
            group=train.group_name,
            tags=train.tags,
            dir=train.logging_dir,
            config=redact(self._config.to_dict()),
        )

    def _write(self, logs: dict[str, float], step: int) -> None:
        self._sink.log(logs, step=step)


class _TensorBoard(_Tracker):
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        root = self._train.logging_dir or Path(self._train.checkpoint_dir) / "logs"
        self._sink = SummaryWriter(str(Path(root) / self._train.project_name))

    def close(self) -> None:
        self._sink.close()
        super().close()

    def _write(self, logs: dict[str, float], step: int) -> None:
        for name, value in logs.items():
            self._sink.add_scalar(name, value, step)
        self._sink.flush()


def trackers(config: TRLConfig) -> list[TrainerCallback]:
    """Returns the callback for `train.tracker` on rank 0, and no callback on other ranks."""
    name = config.train.tracker
    known = {"wandb": _WandB, "tensorboard": _TensorBoard}
    if name is None:
        return []
    if name not in known:
        raise TrunklineError(f"train.tracker={name!r} must be 'wandb', 'tensorboard' or None.")
    if name != "wandb":  # wandb is the default, so the user may not have asked for it
        errors.require(name, f"train.tracker={name!r}")
    if importlib.util.find_spec(name):
        return [] if distributed.rank() else [known[name](config)]
    metrics = Path(config.train.checkpoint_dir) / "metrics.jsonl"
    notice(f"train.tracker is 'wandb', which is not installed. Training continues, and the metrics are in {metrics}.")
    return []
