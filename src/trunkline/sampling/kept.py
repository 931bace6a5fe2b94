"""Keeps CUDA graphs, and the memory that they point into, from one rollout to the next where there is room."""

from dataclasses import dataclass

from torch import Tensor

from trunkline.model import spare
from trunkline.model.hardware import free_bytes
from trunkline.model.memory_plan import KEPT_SHARE
from trunkline.model.policy import Policy
from trunkline.sampling.multi_step import Bursts
from trunkline.sampling.signature import Signature

TRAINING_BYTES = 12  # for the gradient and two moments of a trained weight
MAX_GRAPHS = 256


@dataclass(frozen=True)
class Recordings:
    bursts: Bursts  # with its graphs and its KV cache
    casts: list[Tensor]  # the half-precision copies of weights
    signature: Signature

    @property
    def nbytes(self) -> int:
        return self.bursts.nbytes + sum(cast.nbytes for cast in self.casts)


class Keeper:
    """Holds a sampler's recordings while no stream uses them."""

    def __init__(self, policy: Policy) -> None:
        trained = sum(weight.numel() for weight in policy.parameters() if weight.requires_grad)
        self.device = policy.device
        self.limit = max(0, free_bytes(policy.device) - TRAINING_BYTES * trained) // KEPT_SHARE  # in bytes
        self._held: Recordings | None = None
        spare.holders.add(self)

    def take(self) -> Recordings | None:
        held, self._held = self._held, None
        return held

    def offer(self, recordings: Recordings) -> bool:
        """Keeps them if training has no need of their memory, and returns whether it did."""
        size = recordings.nbytes
        fits = size <= min(self.limit, (free_bytes(self.device) + size) // KEPT_SHARE)
        if wanted := fits and recordings.bursts.graph_count <= MAX_GRAPHS:
            self._held = recordings
        return wanted

    def release(self) -> bool:
        self.limit = 0
        return self.take() is not None
