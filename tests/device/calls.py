"""Makes torch's Python API show a simulated device: `tensor.device`, `device=`, `.to`, `.numpy` and the like."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tests.device import fused
from tests.device.state import is_pinned, storage_of, tensors_in

# CUDA's autocast runs these in fp32, and the CPU's, which stands in for it, does not.
CUDA_FP32 = {"softmax", "log_softmax", "layer_norm", "group_norm", "sum", "cumsum", "logsumexp", "softplus", "norm"}
CUDA_FP32 |= {"exp", "expm1", "log", "log1p", "pow", "__pow__", "rsqrt", "reciprocal"}
FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Calls(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if function in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            with self, self.device.setting(creating=True):  # torch would run a custom backward without this mode
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if args and isinstance(args[0], Tensor) and (special := getattr(self, f"_on_{name.strip('_')}", None)):
            with self.device.setting(creating=False):
                return special(function, *args, **kwargs)
        return self._call(function, name, args, kwargs)

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", "is_cuda", "is_mps") and self.device.holds(tensor):
            return self.device.device if name == "device" else name == f"is_{self.device.kind}"
        return getter(tensor)

    def _call(self, function, name, args, kwargs):
        device, place, pinned = self.device, kwargs.get("device"), kwargs.pop("pin_memory", False)
        inputs = tensors_in(*args, *kwargs.values())
        wanted = any(map(device.holds, inputs)) if place is None else self._names_device(place)
        if wanted and place is not None:
            kwargs["device"] = "cpu"
        if name in FROM_DATA:
            data = args[-1] if args else kwargs["data"]
            if place is None and name != "new_tensor" and not isinstance(data, Tensor):
                wanted = False
            with device.setting(creating=False):
                result = self._move(function(*args, **kwargs), wanted)
        else:
            if wanted and name in CUDA_FP32 and device.kind == "cuda" and torch.is_autocast_enabled("cpu"):
                args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
            if wanted and function is F.rms_norm and device.kind == "cuda" and kwargs["weight"] is not None:
                function = partial(fused.rms_norm, device)
            with device.setting(creating=wanted):
                result = function(*args, **kwargs)
            if place is not None and isinstance(result, Tensor) and device.holds(result) != wanted:
                with device.setting(quiet=True):  # as from `zeros_like` with another device
                    result = self._move(result, wanted)
        return _pin(result) if pinned else result

    def _names_device(self, place):
        return isinstance(place, int) or torch.device(place).type == self.device.kind

    def _move(self, tensor, to_device, non_blocking=False):
        if self.device.holds(tensor) == to_device:
            return tensor
        self.device.transfer(tensor, non_blocking)
        return _Transfer.apply(tensor, self.device, to_device)

    def _on_to(self, function, tensor, *args, copy=False, **kwargs):
        place, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if like := tensors_in(*args):
            place = self.device.device if self.device.holds(like[0]) else place
        if place is None or place.type == "meta":
            return function(tensor, *args, copy=copy, **kwargs)
        to_device = self._names_device(place)
        if to_device == self.device.holds(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        if to_device and dtype not in (None, tensor.dtype):  # torch converts on the host, into pageable memory
            return self._move(tensor.to(dtype), True, non_blocking and is_pinned(tensor))
        return self._move(tensor, to_device, non_blocking).to(dtype or tensor.dtype)

    def _on_cpu(self, _, tensor):
        return self._move(tensor, False)

    def _on_cuda(self, _, tensor, device=None, non_blocking=False):
        return self._move(tensor, True, non_blocking)

    def _on_type_as(self, _, tensor, other):
        return self._on_to(Tensor.to, tensor, other)

    def _on_get_device(self, _, tensor):
        return 0 if self.device.holds(tensor) else -1

    def _on_pin_memory(self, _, tensor):
        if self.device.holds(tensor):
            self.device.fault("pinning a device tensor")
        return _pin(tensor.clone())

    def _on_is_pinned(self, _, tensor):
        return is_pinned(tensor)

    def _on_record_stream(self, _, tensor, stream):
        return None

    def _on_histc(self, function, tensor, *args, **kwargs):
        return function(tensor.float(), *args, **kwargs).to(tensor.dtype)  # CUDA also takes integers

    def _on_tolist(self, function, tensor):
        return function(self._move(tensor.detach(), False))

    def _on_numpy(self, function, tensor, *args, **kwargs):
        if self.device.holds(tensor) and not kwargs.get("force"):
            self.device.fault("numpy of a device tensor")
        return function(self._move(tensor, False), *args, **kwargs)

    _on_array = _on_numpy

    def _on_deepcopy(self, function, tensor, memo):
        with self.device.setting(quiet=True):
            copied = function(tensor, memo)
        return self.device.allocate(copied) if self.device.holds(tensor) else copied


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, device, to_device):
        context.device, context.to_device = device, to_device
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            copied = tensor.clone()
        return device.allocate(copied) if to_device else copied

    @staticmethod
    def backward(context, gradient):
        context.device.transfer(gradient, non_blocking=False)
        return _Transfer.apply(gradient, context.device, not context.to_device), None, None


def _pin(tensor):
    storage_of(tensor).pinned = True
    return tensor


def _widened(tensor):
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
