"""The reference policy: the trained weights as they were at the start."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from trunkline.model.policy import Policy, Scored
from trunkline.sample import Sample


class Reference:
    """Keeps a copy of the trainable tensors alone, and swaps them into the policy to score.

    Frozen weights are shared, so under LoRA this costs one adapter, and an adapter that was trained
    earlier is part of the reference. With a frozen trunk it costs the top blocks.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self._live = policy, policy.trainable()
        self.weights = {name: weight.detach().clone() for name, weight in self._live.items()}

    @contextmanager
    def installed(self) -> Iterator[None]:
        current = {name: weight.data for name, weight in self._live.items()}
        try:
            self._install(self.weights)
            yield
        finally:
            self._install(current)

    def score(self, samples: Sequence[Sample], temperature: float = 1.0) -> list[Scored]:
        with self.installed():
            return self._policy.score(samples, temperature)

    @torch.no_grad()
    def move_towards_policy(self, share: float) -> None:
        """reference <- share * policy + (1 - share) * reference (Gorbatovski et al., 2024)."""
        for name, weight in self._live.items():
            self.weights[name].lerp_(weight, share)

    def load(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(weights[name])

    def _install(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self._live.items():
            weight.data = weights[name]
