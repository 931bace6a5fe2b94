"""Reads, gathers and writes tensors that are split across ranks. The functions also accept plain tensors.

FSDP2 and ZeRO-3 both give each rank one contiguous slice of the flattened tensor, so `Shard` describes either.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import ceil, prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from trunkline import distributed

# A placeholder weight has one of these attributes: a function that reads its values from disk, or its `Shard`.
STORED, SHARD = "_trunkline_stored", "_trunkline_shard"
FILES_PER_RANK = 8
MIN_FILE_BYTES, MAX_FILE_BYTES = 16 << 20, 2 << 30


@dataclass(frozen=True, eq=False)
class Shard:
    shape: tuple[int, ...]  # the shape of the whole tensor
    part: Tensor  # flat; rank r's part starts at r * stride, and the last ranks' parts may be short or empty
    stride: int

    @classmethod
    def cut_from(cls, tensor: Tensor) -> "Shard":
        empty = cls(tuple(tensor.shape), tensor, ceil(tensor.numel() / distributed.world_size()))
        return replace(empty, part=empty.own(tensor).clone())

    def own(self, tensor: Tensor) -> Tensor:
        """Returns this rank's slice of a whole `tensor`."""
        return tensor.reshape(-1)[distributed.rank() * self.stride :][: self.stride]

    def gather(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the whole tensor. Every rank must call it."""
        on = distributed.device(use_cpu=False) if dist.get_backend() == "nccl" else self.part.device
        mine = torch.zeros(self.stride, dtype=dtype or self.part.dtype, device=on)
        mine[: len(self.part)] = self.part
        everyone = mine.new_empty(self.stride * distributed.world_size())
        distributed.all_gather(everyone, mine)
        return everyone[: prod(self.shape)].view(self.shape)


Weight = Tensor | Shard


def shard_of(weight: Any) -> Shard | None:
    """Returns this rank's shard of `weight` as a writable view, or None if the weight is not sharded."""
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
    """Returns the part of `weight` that this rank holds."""
    return shard.part if (shard := shard_of(weight)) else weight.data


def copy_of(weight: Any) -> Weight:
    return replace(shard, part=shard.part.clone()) if (shard := shard_of(weight)) else weight.detach().clone()


def whole(weight: Any) -> Tensor:
    """Returns the weight's full values. If the weight is sharded, every rank must call it."""
    if shard := shard_of(weight):
        distributed.barrier("gather weights")
        return shard.gather()
    if stored := getattr(weight, STORED, None):
        return stored().to(weight.device, weight.dtype)
    return weight.detach()


def part_for(weight: Weight, tensor: Tensor) -> Tensor:
    """Returns the part of a whole `tensor` that corresponds to `local(weight)`."""
    shard = shard_of(weight)
    return (shard.own(tensor) if shard else tensor).to(local(weight))


def fill(weight: Weight, tensor: Tensor) -> None:
    local(weight).copy_(part_for(weight, tensor))


def whole_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, whole(weight)) for name, weight in module.named_parameters())


def size_of(weights: Iterable[Any]) -> int:
    return sum(prod(shape_of(weight)) * local(weight).element_size() for weight in weights)


def write_spread(tensors: Iterable[tuple[str, Tensor]], size: int, stem: Path) -> dict[str, str]:
    """Writes `stem-<rank>-<n>.safetensors`, and returns each tensor's file. Every rank must pass the same `tensors`.

    A file holds whole tensors, so any number of ranks can read them back. A rank holds one file's tensors at a time.
    """
    world = distributed.world_size()
    limit = min(max(size // (world * FILES_PER_RANK), MIN_FILE_BYTES), MAX_FILE_BYTES)
    loads, numbers = [0] * world, [0] * world
    files: dict[str, str] = {}
    mine: dict[str, Tensor] = {}

    def flush() -> None:
        if mine:
            save_file(mine, stem.with_name(files[next(iter(mine))]), {"format": "pt"})
            mine.clear()

    for name, tensor in tensors:
        owner = loads.index(min(loads))
        files[name] = f"{stem.name}-{owner:05}-{numbers[owner]:05}.safetensors"
        before, loads[owner] = loads[owner], loads[owner] + tensor.nbytes
        if owner == distributed.rank():
            mine[name] = tensor.to("cpu", copy=True).contiguous()
        if loads[owner] // limit > before // limit:
            numbers[owner] += 1
            if owner == distributed.rank():
                flush()
    flush()
    return files


def files_of(stem: Path) -> list[Path]:
    return sorted([*stem.parent.glob(f"{stem.name}.safetensors"), *stem.parent.glob(f"{stem.name}-[0-9]*.safetensors")])


class StoredTensors(Mapping[str, Tensor]):
    """The tensors in `stem`'s one or more files. Each is memory-mapped, so copy any that must outlast its file."""

    def __init__(self, stem: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for file in files_of(stem):
            with safe_open(file, "pt") as stored:
                for name in stored.keys():  # noqa: SIM118
                    self.shapes[name], self._files[name] = tuple(stored.get_slice(name).get_shape()), file

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as stored:
            return stored.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
