"""What the methods that train on fixed rows share: a feed, a batch size, and for some a reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from math import ceil
from typing import Any, Generic, TypeVar

from torch import Tensor

from trunkline.config.preference import ReferencedConfig
from trunkline.data.feed import Cursor, Feed
from trunkline.data.supervised import Example
from trunkline.errors import TrunklineError
from trunkline.methods.method import Update, timed
from trunkline.model.policy import Policy, Swap
from trunkline.model.reference import Reference
from trunkline.model.scores import Scores
from trunkline.types import Floats, Sample

T = TypeVar("T")


class Offline(ABC, Generic[T]):
    """A subclass turns examples into an update. Evaluation calls that too."""

    dropout = False
    unit = "rows"  # what an update counts

    def __init__(self, feed: Feed[T], batch: int) -> None:
        self.feed, self.batch, self._asked = feed, batch, batch

    @property
    def steps_per_epoch(self) -> int | None:
        return self.feed.per_epoch and ceil(self.feed.per_epoch / self.batch)

    @property
    def epoch(self) -> float:
        return self.feed.epoch

    @property
    def update_size(self) -> str:
        return f"{self.batch:,} {self.unit}"

    def collect(self, step: int) -> Update:
        return self.update(self.feed.take(self.batch))

    @abstractmethod
    def update(self, examples: Sequence[T]) -> Update: ...

    def state(self) -> dict[str, Any]:
        return {"cursor": asdict(self.feed.cursor), "batch": self.batch}

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        self.feed.cursor, self.batch = (Cursor(**state["cursor"]), state["batch"]) if data else (Cursor(), self._asked)


@dataclass(frozen=True)
class ReferenceLogprobs:
    """Where reference log-probs come from: a `swap` within the policy's own pass, or a `lookup` ahead of it."""

    swap: Swap | None = None
    lookup: Callable[[Sequence[Sample]], list[Floats]] | None = None
    live: Reference | None = None  # its weights, if a resume or a sync needs them
    checksum: str | None = None  # of a reference that a checkpoint does not hold

    def for_loss(self, samples: Sequence[Sample]) -> Callable[[Scores], Tensor | None]:
        if self.lookup is None:
            return lambda scores: scores.reference
        known = self.lookup(samples)
        return lambda scores: scores.per_token(known)

    def log_ratios(self, policy: Policy, samples: Sequence[Sample]) -> list[float]:
        """Of each whole sample, without gradients."""
        scored = policy.score(samples, reference=self.swap)
        theirs: list[Any] = self.lookup(samples) if self.lookup else [one.reference for one in scored]
        return [float((mine.logprobs - other).sum()) for mine, other in zip(scored, theirs, strict=True)]


class PreferenceMethod(Offline[Example]):
    def __init__(
        self, config: ReferencedConfig, policy: Policy, feed: Feed[Example], reference_logprobs: ReferenceLogprobs
    ) -> None:
        super().__init__(feed, config.rows_per_update)
        self.config: Any = config
        self.policy, self.reference_logprobs = policy, reference_logprobs
        self.context: int | None = None  # the most tokens that the policy and the reference both read

    def reference_samples(self, examples: Sequence[Example]) -> list[Sample]:
        """All that an update of these examples will ask the reference about."""
        return [sample for example in examples for sample in example]

    def collect(self, step: int) -> Update:
        def sync(_: dict[str, float]) -> None:
            if self.reference_logprobs.live and self.config.syncs_after(step + 1):
                self.reference_logprobs.live.move_towards_policy(self.config.ref_model_mixup_alpha)

        examples, times = self.feed.take(self.batch), dict[str, float]()
        with (
            timed(times, "reference")
            if self.reference_logprobs.swap or self.reference_logprobs.lookup
            else nullcontext()
        ):
            update = self.update(examples)  # which makes every pass that comes ahead of the policy's own
        return replace(update, after=sync, metrics=update.metrics | times)

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "reference": self.reference_logprobs.live.weights if self.reference_logprobs.live else None,
            "anchor": self.reference_logprobs.checksum,
        }

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        if state.get("anchor", self.reference_logprobs.checksum) != self.reference_logprobs.checksum:
            raise TrunklineError(
                "The reference is not the one that this run began with. Resume with the same model, ref_model and "
                "precompute_ref_log_probs."
            )
        stored, live = bool(state["reference"]), self.reference_logprobs.live is not None
        if stored != live and (
            stored or self.reference_logprobs.checksum is None
        ):  # a ref_model may begin to be synced
            raise TrunklineError(
                "A resume cannot add or drop the reference policy, or stop syncing a ref_model. Resume with the "
                "loss_type and sync_ref_model that the run began with."
            )
        super().restore(state, data=data)
        if self.reference_logprobs.live and state["reference"]:
            self.reference_logprobs.live.load(state["reference"])
