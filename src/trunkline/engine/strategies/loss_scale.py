"""Dynamic loss scaling for fp16 (Micikevicius et al., 2018), which keeps small gradients from rounding to zero.

torch's `GradScaler` drops an update that overflows, and unscales only the weights that the optimizer holds. Here the
learner repeats the update at a lower scale. Every decision follows from the gradient's norm, which all ranks share.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

INITIAL, SMALLEST = 2.0**16, 2.0**-8  # all scales are powers of two, so scaling itself rounds nothing
BACKOFF = 4
GROWTH_INTERVAL = 2000  # updates without an overflow, after which the scale doubles


class LossScale:
    def __init__(self, enabled: bool) -> None:
        self.enabled, self.value = enabled, INITIAL if enabled else 1.0
        self._steady = 0  # updates since the scale last changed
        self._floor = 0.0  # of the next update's scale

    def scale(self, loss: Tensor) -> Tensor:
        return loss * self.value if self.enabled else loss

    def unscale(self, gradients: Sequence[Tensor]) -> None:
        if self.enabled and gradients:
            torch._foreach_mul_(list(gradients), 1 / self.value)

    def backing_off(self) -> Iterator[None]:
        """Lowers the scale before each further attempt. If the caller uses them all up, the scale is put back."""
        before, self._floor = (self.value, self._steady), self.value / BACKOFF
        while self.enabled and self.value > SMALLEST:
            self.value, self._steady = self.value / BACKOFF, 0
            yield
        self.value, self._steady = before

    def count_update(self) -> None:
        """Keeps one step of a back-off. The scale of one steep update would round later gradients to zero."""
        self.value, self._floor = max(self.value, self._floor), 0.0
        self._steady += 1
        if self._steady >= GROWTH_INTERVAL:
            self.value, self._steady = self.value * 2, 0

    def state_dict(self) -> dict[str, Any]:
        """Returns the state under `GradScaler`'s names."""
        return {"scale": self.value, "_growth_tracker": self._steady} if self.enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.enabled and state:
            self.value, self._steady = state["scale"], state["_growth_tracker"]
