"""The state that a model decodes in, made once and then switched on and off."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trunkline.model.modes import training_mode
from trunkline.model.policy import Policy
from trunkline.model.tuned import using


class Decoding:
    """Holds the prepacked weights between uses, so that the model is plain while rewards run."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self._forwards = policy, policy.forwards(decoding=True)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with torch.no_grad(), training_mode(self.policy.model, False), self.policy.autocast(), using(self._forwards):
            yield

    def close(self) -> None:
        self._forwards.clear()
