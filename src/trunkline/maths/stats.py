"""Metrics that combine exactly across micro-batches, ranks and steps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

FP32_NOISE = 1e-5  # the rounding error of one log-prob or score over a whole forward pass


@dataclass(frozen=True)
class Stat:
    """A statistic of `count` values, which can be added to another of its kind."""

    kind: Literal["mean", "sum", "min", "max"]
    # For a mean, this is the sum. A tensor stays on its device, since reading it makes the host wait.
    value: float | Tensor
    count: int = 1

    def __add__(self, other: "Stat") -> "Stat":
        if not (self.count and other.count):
            return self if self.count else other
        pair = float(self.value), float(other.value)
        if self.kind == "min":
            value = min(pair)
        elif self.kind == "max":
            value = max(pair)
        else:
            value = sum(pair)
        return Stat(self.kind, value, self.count + other.count)

    def __reduce__(self) -> tuple[type["Stat"], tuple[str, float, int]]:
        """Pickles the value as a number, so that another rank does not get a tensor on this rank's device."""
        return Stat, (self.kind, float(self.value), self.count)


Stats = dict[str, Stat]


def mean(values: Tensor) -> Stat:
    return Stat("mean", values.detach().float().sum(), values.numel())


def wins(lead: Tensor, scale: Tensor, dtype: torch.dtype) -> Stat:
    """Returns the share of `lead` that is above the rounding error of `dtype` times `scale`.

    Two passes that should tie differ by noise, whose sign depends on the processor and on the batch's layout.
    """
    return mean(lead > max(torch.finfo(dtype).eps, FP32_NOISE) * scale)


def largest(values: Tensor) -> Stat:
    return Stat("max", values.detach().max() if values.numel() else -torch.inf, values.numel())


def smallest(values: Tensor) -> Stat:
    return Stat("min", values.detach().min() if values.numel() else torch.inf, values.numel())


def on_host(parts: Sequence[Mapping[str, Stat]]) -> list[Stats]:
    """Replaces the tensors in the statistics with numbers. Tensors of one device and type are read in one transfer."""
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for stat in (stat for part in parts for stat in part.values()):
        if isinstance(stat.value, Tensor):
            alike.setdefault((stat.value.device, stat.value.dtype), []).append(stat.value.reshape(()))
    numbers = {kind: iter(torch.stack(tensors).tolist()) for kind, tensors in alike.items()}

    def read(stat: Stat) -> Stat:
        value = stat.value
        return replace(stat, value=next(numbers[value.device, value.dtype])) if isinstance(value, Tensor) else stat

    return [{name: read(stat) for name, stat in part.items()} for part in parts]


def merge(parts: Iterable[Mapping[str, Stat]]) -> Stats:
    merged: Stats = {}
    for part in parts:
        for name, stat in part.items():
            merged[name] = merged[name] + stat if name in merged else stat
    return merged


def resolve(stats: Mapping[str, Stat]) -> dict[str, float]:
    """Returns the numbers to log. A statistic with a count of 0 is left out."""
    return {name: float(s.value) / (s.count if s.kind == "mean" else 1) for name, s in stats.items() if s.count}
