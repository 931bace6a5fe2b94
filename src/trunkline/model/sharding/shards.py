"""Tensors that are spread over the ranks. The functions take a plain tensor too, so callers need not ask which.

FSDP2 and ZeRO-3 both leave each rank one run of the flattened tensor, so one type describes either.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trunkline import distributed

STORED, SHARD = "_trunkline_stored", "_trunkline_shard"  # on a weight that is a placeholder: where its values are


@dataclass(frozen=True, eq=False)
class Shard:
    shape: tuple[int, ...]  # of the whole
    part: Tensor  # flat; rank r's starts at r * stride, and the last ranks' may be short or empty
    stride: int

    @classmethod
    def cut_from(cls, tensor: Tensor) -> "Shard":
        empty = cls(tuple(tensor.shape), tensor, ceil(tensor.numel() / distributed.world_size()))
        return replace(empty, part=empty.own(tensor).clone())

    def own(self, tensor: Tensor) -> Tensor:
        """This rank's run of a whole `tensor`."""
        return tensor.reshape(-1)[distributed.rank() * self.stride :][: self.stride]

    def gather(self, dtype: torch.dtype | None = None) -> Tensor:
        """Every rank must be here."""
        on = distributed.device(use_cpu=False) if dist.get_backend() == "nccl" else self.part.device
        mine = torch.zeros(self.stride, dtype=dtype or self.part.dtype, device=on)
        mine[: len(self.part)] = self.part
        everyone = mine.new_empty(self.stride * distributed.world_size())
        distributed.all_gather(everyone, mine)
        return everyone[: prod(self.shape)].view(self.shape)


Weight = Tensor | Shard


def shard_of(weight: Any) -> Shard | None:
    """A view, through which the weight can also be written."""
    if hasattr(weight, "ds_tensor"):
        shape, stride = tuple(weight.ds_shape), weight.ds_tensor.numel()
        return Shard(shape, weight.ds_tensor.data[: max(0, prod(shape) - distributed.rank() * stride)], stride)
    if hasattr(weight, "to_local"):
        rows, *rest = weight.shape
        stride = ceil(rows / distributed.world_size()) * prod(rest)
        return Shard((rows, *rest), weight.detach().to_local().view(-1), stride)
    return weight if isinstance(weight, Shard) else getattr(weight, SHARD, None)


def is_sharded(module: nn.Module) -> bool:
    return any(map(shard_of, module.parameters()))


def shape_of(weight: Weight) -> tuple[int, ...]:
    return tuple((shard_of(weight) or weight).shape)


def local(weight: Any) -> Tensor:
    """What this rank holds of it."""
    return shard.part if (shard := shard_of(weight)) else weight.data


def copy_of(weight: Any) -> Weight:
    return replace(shard, part=shard.part.clone()) if (shard := shard_of(weight)) else weight.detach().clone()


def whole(weight: Any) -> Tensor:
    """Of a sharded weight, every rank must ask."""
    if shard := shard_of(weight):
        distributed.meet("gather weights")
        return shard.gather()
    if stored := getattr(weight, STORED, None):
        return stored().to(weight.device, weight.dtype)
    return weight.detach()


def part_for(weight: Weight, tensor: Tensor) -> Tensor:
    """What corresponds to `local(weight)` in a whole `tensor`."""
    shard = shard_of(weight)
    return (shard.own(tensor) if shard else tensor).to(local(weight))


def fill(weight: Weight, tensor: Tensor) -> None:
    local(weight).copy_(part_for(weight, tensor))


def whole_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, whole(weight)) for name, weight in module.named_parameters())
