"""Metrics that combine exactly across micro-batches, ranks and steps."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stat:
    kind: Literal["mean", "sum", "min", "max"]
    value: float  # for a mean, the sum
    count: int = 1

    def __add__(self, other: "Stat") -> "Stat":
        if not (self.count and other.count):
            return self if self.count else other
        pair = self.value, other.value
        value = min(pair) if self.kind == "min" else max(pair) if self.kind == "max" else sum(pair)
        return Stat(self.kind, value, self.count + other.count)


Stats = dict[str, Stat]


def mean(values: Tensor) -> Stat:
    return Stat("mean", float(values.detach().float().sum()), values.numel())


def largest(values: Tensor) -> Stat:
    return Stat("max", float(values.detach().max()) if values.numel() else -torch.inf, values.numel())


def smallest(values: Tensor) -> Stat:
    return Stat("min", float(values.detach().min()) if values.numel() else torch.inf, values.numel())


def merge(parts: Iterable[Mapping[str, Stat]]) -> Stats:
    merged: Stats = {}
    for part in parts:
        for name, stat in part.items():
            merged[name] = merged[name] + stat if name in merged else stat
    return merged


def resolve(stats: Mapping[str, Stat]) -> dict[str, float]:
    """The numbers to log. A statistic of nothing is left out."""
    return {name: s.value / s.count if s.kind == "mean" else s.value for name, s in stats.items() if s.count}
