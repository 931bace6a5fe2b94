"""Applies a GPU's rules to each aten operation, and counts those that would launch a kernel or wait for one."""

from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.device.graph import use_workspace
from tests.device.state import storage_of, tensors_in

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Their result, or its shape, must reach the host.
SYNCING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
SYNCING |= {"_unique2", "unique_dim", "unique_consecutive"}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
NO_KERNEL |= {"resize_", "_local_scalar_dense", "unsafe_split", "is_same_size"}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm_"}


class Operations(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        device, kwargs = self.device, kwargs or {}
        with torch._C.DisableTorchFunction():
            if is_view(operation):
                return operation(*args, **kwargs)
            inputs = tensors_in(*args, *kwargs.values())
            host = [tensor for tensor in inputs if not device.holds(tensor)]
            if len(host) == len(inputs) and (inputs or not device.creating):
                return operation(*args, **kwargs)
            name = operation.overloadpacket.__name__
            if name == "copy_" and host:
                device.transfer(args[1], non_blocking=args[2:] == (True,))
            else:
                self._check(operation, name, args, kwargs, host)
                if name not in NO_KERNEL:
                    device.count("launches")
                    if not device.quiet:
                        device.operations.add(operation)
            if name in PRODUCTS and device.aside:
                use_workspace(device)
            if device.capture:
                device.capture.preserve(written(operation, args, kwargs))
            with self._own_generator() if torch.Tag.nondeterministic_seeded in operation.tags else nullcontext():
                result = operation(*args, **kwargs)
            given = {id(storage_of(tensor)) for tensor in inputs}
            made = [device.allocate(one) for one in tensors_in(result) if id(storage_of(one)) not in given]
            if device.capture and name not in SYNCING:
                device.capture.record(operation, args, kwargs, result, made)
            return result

    def _check(self, operation, name, args, kwargs, host):
        device = self.device
        if name in INDEXING:
            indices = tensors_in(args[1])
            if not device.holds(args[0]):
                device.fault("device index into a host tensor")
            for index in indices:
                if not device.holds(index):
                    device.transfer(index, non_blocking=False)
                elif index.dtype == torch.bool and not (name != "index" and _fills(device, args)):
                    device.sync("boolean index")
            host = [tensor for tensor in host if not any(tensor is one for one in (args[0], *indices))]
        if name in SYNCING or (operation is torch.ops.aten.repeat_interleave.Tensor and not kwargs.get("output_size")):
            device.sync(name)
        # A host tensor with no dimensions passes as a number, unless it is joined or written to.
        outputs = written(operation, args, kwargs) if host else ()
        if name != "set_" and any(one.ndim or name == "stack" or any(one is out for out in outputs) for one in host):
            device.fault(f"mixed devices in {name}")

    @contextmanager
    def _own_generator(self):
        host = torch.get_rng_state()
        torch.set_rng_state(self.device.generator.get_state())
        try:
            yield
        finally:
            self.device.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host)


def _fills(device, args):
    """Returns whether torch turns this `index_put_` into `masked_fill_`, which needs no sync."""
    return len(tensors_in(args[1])) == 1 and args[2].numel() == 1 and not device.holds(args[2]) and not any(args[3:4])


@cache
def is_view(operation):
    return operation.is_view or (torch.Tag.inplace_view in operation.tags and "resize" not in operation.name())


def written(operation, args, kwargs):
    """Returns the tensors that the operation changes in place."""
    arguments = operation._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return tensors_in(*(given.get(one.name) for one in arguments if one.alias_info and one.alias_info.is_write))
