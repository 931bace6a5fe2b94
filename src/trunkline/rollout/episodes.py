"""Prompts to groups of finished episodes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from trunkline.config.turns import TurnOptions
from trunkline.data.prompts import Prompt
from trunkline.data.render import Chat, Renderer
from trunkline.rollout.sampler import LogitsHook, Request, Sampler
from trunkline.sample import Sample, SamplingSpec

Environment = Any


@dataclass(frozen=True)
class Episode:
    sample: Sample
    reply: str | Chat
    ids: list[int]
    turn_ids: list[list[int]]
    environment: Any = None
    reward: float | None = None
    infos: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    return {}


class Environments:
    def __init__(
        self,
        options: TurnOptions,
        *,
        tools: Any = None,
        environment_factory: Any = None,
        custom: Callable[[], Environment] | None = None,
    ) -> None:
        self.schemas: list[dict[str, Any]] | None = None
        self.reward_name: str | None = None
        self.multi_turn = False


class Play:
    def __init__(self, player: "Player", spec: SamplingSpec, version: int, hook: LogitsHook | None) -> None:
        self.player, self.arguments = player, (spec, version, hook)
        self.waiting: list[tuple[Prompt, Request]] = []
        self.done: deque[list[Episode]] = deque()

    def submit(self, prompt: Prompt, count: int, key: tuple[int, ...]) -> None:
        self.waiting.append((prompt, Request(prompt.ids, count, key)))

    def next_group(self) -> list[Episode]:
        if not self.done:
            groups = self.player.sampler.sample([request for _, request in self.waiting], *self.arguments)
            for (prompt, _), group in zip(self.waiting, groups, strict=True):
                self.done.append([self._episode(prompt, sample) for sample in group])
            self.waiting = []
        return self.done.popleft()

    def _episode(self, prompt: Prompt, sample: Sample) -> Episode:
        ids, renderer = sample.target_ids, self.player.renderer
        text = renderer.text(ids[:-1] if ids[-1] in renderer.stop_ids else ids)
        reply = text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
        return Episode(sample, reply, ids, [ids])


class Player:
    def __init__(self, sampler: Sampler, renderer: Renderer, environments: Environments, context: int | None) -> None:
        self.sampler, self.renderer = sampler, renderer

    @contextmanager
    def open(self, spec: SamplingSpec, version: int, hook: LogitsHook | None = None) -> Iterator[Play]:
        yield Play(self, spec, version, hook)
