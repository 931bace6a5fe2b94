"""What the loop asks of a method. A method knows no device, rank, file or progress bar."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from trunkline.maths.stats import Stats
from trunkline.model.policy import Swap
from trunkline.model.scores import Scores
from trunkline.types import Sample


@dataclass(frozen=True)
class Loss:
    total: Tensor  # a sum over the micro-batch, never a mean
    stats: Stats


@dataclass(frozen=True)
class Update:
    """One optimizer step. The learner splits `samples` as it likes, and divides the summed loss by `count`."""

    samples: list[Sample]
    loss: Callable[[Scores], Loss]
    count: float
    temperature: float = 1.0
    reference: Swap | None = None  # asks for `Scores.reference`
    together: int | Sequence[int] = 1  # lengths of the runs of samples that must share a micro-batch
    tokens: int = 0  # newly seen, counted row by row
    no_signal: str | None = None  # why nothing can be learned from it, if so
    stats: Stats = field(default_factory=dict)  # merged with the loss's
    metrics: dict[str, float] = field(default_factory=dict)
    records: list[dict[str, Any]] = field(default_factory=list)  # lines for completions.jsonl
    after: Callable[[dict[str, float]], None] | None = None  # given the step's metrics, once the weights have moved


@dataclass
class RolloutLog:
    """The parts of an `Update` that are logged once, on the step that samples a rollout."""

    metrics: dict[str, float] = field(default_factory=dict)
    records: list[dict[str, Any]] = field(default_factory=list)
    tokens: int = 0


class Method(Protocol):
    dropout: bool

    @property
    def steps_per_epoch(self) -> int | None:
        """None where it is not known beforehand."""
        ...

    @property
    def epoch(self) -> float:
        """Passes over the data, counting the updates collected so far."""
        ...

    @property
    def update_size(self) -> str:
        """In words, as in "8 rows"."""
        ...

    def collect(self, step: int) -> Update:
        """The update that follows `step` earlier ones, after any passes without gradients that it needs."""
        ...

    def state(self) -> dict[str, Any]:
        """All that a resume needs, as JSON values, arrays and tensors. A later `collect` must not change it."""
        ...

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        """`data=False` starts the data afresh."""
        ...


@contextmanager
def timed(metrics: dict[str, float], phase: str) -> Iterator[None]:
    start = _clock()
    yield
    metrics[f"time/{phase}"] = metrics.get(f"time/{phase}", 0.0) + _clock() - start


def _clock() -> float:
    """Waits for the GPU, whose queued work would otherwise be charged to the next phase."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
