"""The state that a model decodes in, made once and then switched on and off."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trunkline.model.linear import fast_linears
from trunkline.model.modes import training_mode
from trunkline.model.policy import Policy


class Decoding:
    """Holds the prepacked weights between uses, so that the model is plain while rewards run."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        plain = [module for module in policy.model.modules() if "forward" not in vars(module)]
        with torch.no_grad(), policy.autocast(), fast_linears(policy.model, decoding=True):
            self._forwards: dict[nn.Module, Any] = {one: one.forward for one in plain if "forward" in vars(one)}

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with torch.no_grad(), training_mode(self.policy.model, False), self.policy.autocast(cache=True):
            try:
                for module, forward in self._forwards.items():
                    module.forward = forward
                yield
            finally:
                for module in self._forwards:
                    vars(module).pop("forward", None)

    def close(self) -> None:
        self._forwards.clear()
