"""Sampling from a policy whose weights are sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trunkline.model.sharding.gathered import Mirror
from trunkline.sampling.sampler import LogitsHook, Sampler, Stream
from trunkline.sampling.tree_sampler import TreeSampler
from trunkline.types import SamplingSpec


@dataclass
class MirroredSampler(Sampler):
    """`inner` samples from the mirror's copy. With `whole` the weights are gathered once, and else for every token."""

    inner: Sampler
    mirror: Mirror
    whole: bool
    decoder_start: int | None = None

    def __post_init__(self) -> None:
        self.name = self.inner.name
        if isinstance(self.inner, TreeSampler):  # weights are gathered to a new place for each rollout
            self.inner.keeper.release()

    @contextmanager
    def open(self, spec: SamplingSpec, hook: LogitsHook | None = None, span: int | None = None) -> Iterator[Stream]:
        with self.mirror.showing(whole=self.whole), self.inner.open(spec, hook, span) as stream:
            yield stream
