"""The state that a model decodes in, made once and then switched on and off."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trunkline.model.eager import fp32_scores
from trunkline.model.memory import is_out_of_memory
from trunkline.model.modes import training_mode
from trunkline.model.policy import Policy
from trunkline.model.tuned import using
from trunkline.notices import warn
from trunkline.rollout.fused import fused_forwards


class Decoding:
    """Holds the prepacked weights between uses, so that the model is plain while rewards run.

    With `earlier`, it lists its half-precision copies of weights in `casts`, and makes them in those tensors if it can.
    """

    def __init__(self, policy: Policy, earlier: Sequence[Tensor] | None = None) -> None:
        casting = _CastingInto(earlier or (), policy.dtype)
        try:
            with nullcontext() if earlier is None else casting:
                forwards = policy.forwards(decoding=True)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            forwards, casting.casts = {}, []
            warn("Sampling is slower, because the copy of the weights that it prefers does not fit in memory.")
        self.policy, self.casts, self._forwards = policy, casting.casts, fused_forwards(policy, forwards)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        policy = self.policy
        with (
            torch.no_grad(),
            training_mode(policy.model, False),
            policy.autocast(),
            using(self._forwards),
            fp32_scores(policy.model, policy.text_config, policy.dtype),
        ):
            yield

    def close(self) -> None:
        self._forwards.clear()
        self.casts = []


class _CastingInto(TorchDispatchMode):
    """Writes the n-th cast to `dtype` into the n-th of `earlier`, so that a recorded step finds the new values."""

    def __init__(self, earlier: Sequence[Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self._earlier = dtype, iter(earlier)
        self.casts: list[Tensor] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        source = args[0] if operation is torch.ops.aten._to_copy.default else None
        if source is None or kwargs.get("dtype") != self.dtype or kwargs.get("device") not in (None, source.device):
            return operation(*args, **kwargs)
        old = next(self._earlier, None)
        if old is not None and old.dtype == self.dtype and _layout(old) == _layout(source):
            self.casts.append(old.copy_(source))
        else:
            self.casts.append(operation(*args, **kwargs))
        return self.casts[-1]


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.shape, tensor.stride()
