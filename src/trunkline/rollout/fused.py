"""Forwards for decoding that launch fewer kernels than the modules' own. They hold no copy of a weight."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trunkline.model.policy import Policy
from trunkline.model.recognise import Norm, recognise
from trunkline.model.tuned import Forward, Forwards


def fused_forwards(policy: Policy, tuned: Forwards) -> Forwards:
    """Returns `tuned`, with RMS norms as one kernel, and with one cast for linear layers that share an input."""
    half = policy.dtype != torch.float32
    if not policy.tuned or (policy.device.type == "cpu" and not half):
        return tuned
    forwards, cast = dict(tuned), _SharedCast(policy.dtype)
    for module in policy.model.modules():
        if "forward" in vars(module):  # someone else's
            continue
        if type(module) is nn.Linear and half:
            forwards[module] = partial(cast.then, tuned.get(module, module.forward))
        elif module not in tuned and isinstance(kind := recognise(module), Norm) and _stays_fp32(module):
            forwards[module] = partial(_norm, module, module.forward, kind)
    return forwards


def _stays_fp32(norm: Any) -> bool:
    """Some norms, such as T5's, round an fp32 input to the precision of their weight."""
    return bool(norm.forward(torch.zeros_like(norm.weight, dtype=torch.float32)[None, None]).dtype == torch.float32)


def _norm(module: Any, own: Forward, kind: Norm, x: Tensor) -> Tensor:
    if x.dtype != torch.float32:  # models differ in where they round, and training uses their own way
        return own(x)
    weight = module.weight.float()
    return F.rms_norm(x, weight.shape, weight + kind.offset if kind.offset else weight, kind.epsilon)


class _SharedCast:
    """Autocast would cast one input again for each of q, k and v, and for each of their adapters."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._latest: tuple[Tensor, int, Tensor] | None = None  # an input, its count of changes in place, and its cast

    def then(self, forward: Forward, x: Tensor) -> Tensor:
        if x.dtype != torch.float32 or x.is_inference() or not torch.is_autocast_enabled(x.device.type):
            return forward(x)
        if self._latest is None or self._latest[0] is not x or self._latest[1] != x._version:
            self._latest = x, x._version, x.to(self.dtype)
        return forward(self._latest[2])
