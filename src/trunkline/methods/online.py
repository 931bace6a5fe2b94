"""What the methods that learn from their own rollouts share: the order of the updates, and a reference."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trunkline.config.grpo import RolloutShape
from trunkline.data.feed import Cursor, Feed
from trunkline.data.prompts import Prompt
from trunkline.errors import counted
from trunkline.model.policy import Policy
from trunkline.model.reference import Reference
from trunkline.rollout.collector import Rollout, RolloutCollector
from trunkline.types import GAP, Floats, Sample


@dataclass(frozen=True, eq=False)
class Experience:
    """A completion with all that its loss needs. The arrays are [targets]."""

    sample: Sample
    advantage: Any  # one number, or an array
    old_logprobs: Floats | None = None  # None while the policy that sampled it is the one being trained
    reference_logprobs: Floats | None = None
    values: Floats | None = None


@dataclass(frozen=True)
class _Ahead:
    """Prompts that were taken early. Until their rollout is held, a checkpoint counts them as not taken."""

    cursor: Cursor  # before them
    epoch: float
    prompts: list[Prompt]


class Replay:
    def __init__(
        self, feed: Feed[Prompt], shape: RolloutShape, spares: Feed[Prompt] | None = None, seed: int | None = None
    ) -> None:
        """`spares` refill tied groups. With an order of their own, they leave the length of an epoch alone.

        With a `seed`, each pass over a rollout deals its completions out anew.
        """
        self._seed = seed
        self.feed, self.shape, self._spares = feed, shape, spares or feed
        self._held: list[Experience] = []
        self._served = 0  # updates taken from `_held`
        self._ahead: _Ahead | None = None

    @property
    def steps_per_epoch(self) -> int | None:
        return self.feed.per_epoch and math.ceil(self.feed.per_epoch / self.shape.prompts) * self.shape.iterations

    @property
    def epoch(self) -> float:
        left = 1 - self._served / self._updates if self._held else 0.0
        taken = (self._ahead or self.feed).epoch
        return max(0.0, taken - left * len(self._held) / self.shape.group / (self.feed.per_epoch or math.inf))

    @property
    def update_size(self) -> str:
        shape = self.shape
        groups = f" ({counted(shape.prompts, 'prompt')} x {shape.group})" * (shape.group > 1)
        size = counted(self._size, "completion") + groups
        return size + f"; a rollout feeds {shape.updates * shape.iterations} updates" * self.reuses

    @property
    def reuses(self) -> bool:
        return self.shape.updates * self.shape.iterations > 1

    @property
    def finished_a_pass(self) -> bool:
        return not self._held or self._served % (self._updates // self.shape.iterations) == 0

    def next(self, roll_out: Callable[[Sequence[Prompt]], list[Experience]]) -> list[Experience]:
        """The next update's completions. `roll_out` is called when the last rollout is used up."""
        if not self._held:
            self._held = roll_out(self._ahead.prompts if self._ahead else self._take())
            self._ahead = None
        number, place = divmod(self._served, self._updates // self.shape.iterations)
        order = np.arange(len(self._held))
        if self._seed is not None:
            np.random.default_rng([self._seed, self._held[0].sample.policy_version or 0, number]).shuffle(order)
        update = [self._held[index] for index in sorted(order[place * self._size : (place + 1) * self._size])]
        self._served += 1
        if self._served == self._updates:
            self._held, self._served = [], 0
        return update

    def upcoming(self) -> list[Prompt] | None:
        """The prompts that the next update will roll out, if it needs a new rollout."""
        if not (self._held or self._ahead):
            self._ahead = _Ahead(self.feed.cursor, self.feed.epoch, self._take())
        return self._ahead.prompts if self._ahead else None

    def spare(self) -> Prompt:
        return self._spares.take(1)[0]

    def state(self) -> dict[str, Any]:
        return {
            "shape": dataclasses.asdict(self.shape),
            "cursor": dataclasses.asdict((self._ahead or self.feed).cursor),
            "spares": dataclasses.asdict(self._spares.cursor),
            "held": [_fields(item) | {"sample": _fields(item.sample)} for item in self._held],
            "served": self._served,
        }

    def restore(self, state: dict[str, Any] | None) -> None:
        """None goes back to the start of the data."""
        self.feed.cursor, self._held, self._served, self._ahead = Cursor(), [], 0, None
        self._spares.cursor = Cursor(**state["spares"]) if state else Cursor()
        if state is not None:
            self.shape, self.feed.cursor = RolloutShape(**state["shape"]), Cursor(**state["cursor"])
            self._held = [Experience(**item | {"sample": Sample(**item["sample"])}) for item in state["held"]]
            self._served = state["served"]

    def _take(self) -> list[Prompt]:
        return self.feed.take(self.shape.prompts * self.shape.updates)

    @property
    def _size(self) -> int:
        return self.shape.prompts * self.shape.group

    @property
    def _updates(self) -> int:
        return math.ceil(len(self._held) / self._size) * self.shape.iterations


def _fields(item: Any) -> dict[str, Any]:
    return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}


class Online:
    """A subclass turns a rollout into experience, and experience into an update."""

    dropout = False

    def __init__(
        self, config: Any, policy: Policy, collector: RolloutCollector, replay: Replay, *, reference: bool
    ) -> None:
        self.config, self.policy, self.collector, self.replay = config, policy, collector, replay
        self.reference, self.temperature = Reference(policy) if reference else None, collector.spec.temperature

    @property
    def steps_per_epoch(self) -> int | None:
        return self.replay.steps_per_epoch

    @property
    def epoch(self) -> float:
        return self.replay.epoch

    @property
    def update_size(self) -> str:
        return self.replay.update_size

    def next_batch(self, step: int, roll_out: Callable[[Sequence[Prompt]], list[Experience]]) -> list[Experience]:
        """`roll_out` is called when the last rollout is used up."""
        batch = self.replay.next(roll_out)
        if self.config.async_generate and (upcoming := self.replay.upcoming()):
            self.collector.ahead(upcoming, self.replay.shape.group, step + 1)
        return batch

    def held_out_rollout(self, prompts: Sequence[Prompt], step: int) -> Rollout:
        group = self.config.num_generations_eval or self.replay.shape.group
        return self.collector(prompts, group, step, evaluating=True)

    def sync_reference(self, step: int) -> None:
        if self.reference and self.config.syncs_after(step + 1):
            self.reference.move_towards_policy(self.config.ref_model_mixup_alpha)

    def state(self) -> dict[str, Any]:
        return {"replay": self.replay.state(), "reference": self.reference.weights if self.reference else None}

    def restore(self, state: dict[str, Any], *, data: bool = True) -> None:
        self.replay.restore(state["replay"] if data else None)
        if self.reference and state["reference"]:
            self.reference.load(state["reference"])


def gap_metrics(policy_logprobs: Floats, sampler_logprobs: Floats) -> dict[str, float]:
    gap = np.abs(policy_logprobs - sampler_logprobs)
    return {f"{GAP}/mean": float(gap.mean()), f"{GAP}/max": float(gap.max())}
