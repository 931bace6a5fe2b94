"""Base classes for the methods that train on a fixed data set."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from math import ceil
from typing import Any, Generic, TypeVar

from trunkline.config.preference import ReferencedConfig
from trunkline.data.feed import Cursor, Feed
from trunkline.data.supervised import Example
from trunkline.engine.engine import Engine
from trunkline.engine.timing import Stopwatch
from trunkline.errors import TrunklineError
from trunkline.methods.method import Update
from trunkline.methods.reference_logprobs import ReferenceLogprobs
from trunkline.types import Sample

T = TypeVar("T")


class Offline(ABC, Generic[T]):
    """A method that trains on fixed rows. A subclass implements `update`, which evaluation also calls."""

    dropout = False

    def __init__(self, feed: Feed[T], batch: int, unit: str = "rows") -> None:
        """Each update takes `batch` examples from `feed`. Messages call the examples `unit`."""
        self.feed, self.batch, self.unit = feed, batch, unit
        self._asked = batch  # a resume replaces `batch` with the size in its checkpoint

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

    def after_step(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        return {}

    def state(self) -> dict[str, Any]:
        return {"cursor": asdict(self.feed.cursor), "batch": self.batch}

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        if data:
            self.feed.cursor, self.batch = Cursor(**state["cursor"]), state["batch"]
        else:
            self.feed.cursor, self.batch = Cursor(), self._asked


class PreferenceMethod(Offline[Example]):
    """The base of DPO and KTO, which compare the policy with a reference."""

    def __init__(
        self, config: ReferencedConfig, engine: Engine, feed: Feed[Example], reference: ReferenceLogprobs
    ) -> None:
        super().__init__(feed, config.rows_per_update)
        self.config: Any = config
        self.engine, self.reference = engine, reference

    @classmethod
    def reference_samples(cls, config: Any, context: int | None, examples: Sequence[Example]) -> list[Sample]:
        """Returns every sample whose reference log-probs an update of these examples needs."""
        return [sample for example in examples for sample in example]

    def collect(self, step: int) -> Update:
        examples, watch = self.feed.take(self.batch), Stopwatch()
        with watch("reference") if self.config.needs_reference else nullcontext():
            update = self.update(examples)  # this runs every pass that precedes the training pass
        return replace(update, metrics=update.metrics | watch.metrics)

    def after_step(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        if self.reference.live and self.config.syncs_after(step + 1):
            self.reference.live.move_towards_policy(self.config.ref_model_mixup_alpha)
        return {}

    def state(self) -> dict[str, Any]:
        live = self.reference.live
        return super().state() | {"reference": live.weights if live else None, "anchor": self.reference.checksum}

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        live, checksum = self.reference.live, self.reference.checksum
        if state.get("anchor", checksum) != checksum:
            raise TrunklineError(
                "The reference is not the one that this run began with. Resume with the same model, ref_model and "
                "precompute_ref_log_probs."
            )
        stored = bool(state["reference"])
        if stored != bool(live) and (stored or checksum is None):  # a resume may start to sync a ref_model
            raise TrunklineError(
                "A resume cannot add or drop the reference policy, or stop syncing a ref_model. Resume with the "
                "loss_type and sync_ref_model that the run began with."
            )
        super().restore(state, data=data)
        if live and stored:
            live.load(state["reference"])
