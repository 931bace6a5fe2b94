"""Tensors to safetensors files and back, with the work and the memory shared among the ranks."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trunkline import distributed
from trunkline.model.sharding.shards import local, shape_of

FILES_PER_RANK, MIN_FILE_BYTES, MAX_FILE_BYTES = 8, 16 << 20, 2 << 30


def size_of(weights: Iterable[Any]) -> int:
    return sum(prod(shape_of(weight)) * local(weight).element_size() for weight in weights)


def write_spread(tensors: Iterable[tuple[str, Tensor]], size: int, stem: Path) -> dict[str, str]:
    """Writes `stem-<rank>-<n>.safetensors`, and returns each tensor's file. Every rank is given the same `tensors`.

    A file holds whole tensors, so any number of ranks can read them back. A rank keeps one file's worth at a time.
    """
    world = distributed.world_size()
    limit = min(max(size // (world * FILES_PER_RANK), MIN_FILE_BYTES), MAX_FILE_BYTES)
    loads, numbers, files, mine = [0] * world, [0] * world, dict[str, str](), dict[str, Tensor]()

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
    """The tensors in `stem`'s one file or many. Each is mapped from its file, so copy what must last."""

    def __init__(self, stem: Path) -> None:
        self.shapes, self._files = dict[str, tuple[int, ...]](), dict[str, Path]()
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
