"""Saves nested state to a JSON file and a safetensors file, and loads it again. Nothing is pickled."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from trunkline import distributed
from trunkline.errors import TrunklineError
from trunkline.model.sharding.shards import Shard, files_of, shard_of, size_of, whole, write_spread


@dataclass(frozen=True)
class Gathered:
    """A sharded tensor that the ranks gather only when it is about to be written."""

    read: Callable[[], Tensor]
    size: int  # in bytes


def save_state(state: Any, stem: Path) -> None:
    """Saves JSON values, tuples, mappings with any keys, arrays, and whole or sharded tensors.

    Every rank must call it with the same state. If any tensor is sharded, each rank writes some of the tensors.
    """
    found: list[Any] = []

    def store(tensor: Any) -> str:
        found.append(tensor)
        return str(len(found) - 1)

    def encode(value: Any) -> Any:
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case Tensor() | Shard() | Gathered():
                return {"$tensor": store(value)}
            case np.ndarray():
                return {"$array": store(torch.from_numpy(value.copy()))}
            case list():
                return [encode(item) for item in value]
            case tuple():
                return {"$tuple": [encode(item) for item in value]}
            case Mapping() if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: encode(item) for key, item in value.items()}
            case Mapping():
                return {"$items": [[encode(key), encode(item)] for key, item in value.items()]}
        raise TrunklineError(
            f"A checkpoint cannot hold a {type(value).__name__}: the state of an optimizer or scheduler must be "
            "numbers, text and tensors. Set save_only_model=True to save without that state."
        )

    text = json.dumps(encode(state))
    if distributed.rank() == 0:
        stem.with_suffix(".json").write_text(text)
    if any(isinstance(tensor, Gathered) or shard_of(tensor) for tensor in found):
        size = sum(tensor.size if isinstance(tensor, Gathered) else size_of([tensor]) for tensor in found)
        write_spread(((str(at), _whole(tensor)) for at, tensor in enumerate(found)), size, stem)
    elif distributed.rank() == 0:
        save_file(dict(_unshared(found)), stem.with_suffix(".safetensors"))


def _whole(tensor: Any) -> Tensor:
    if not isinstance(tensor, Gathered):
        return whole(tensor)
    distributed.barrier("gather weights")
    return tensor.read()


def _unshared(tensors: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors by name, and copies any that shares memory with another, which safetensors refuses."""
    storages: set[int] = set()
    for at, tensor in enumerate(tensor.detach().contiguous() for tensor in tensors):
        yield str(at), tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())


def load_state(stem: Path) -> Any:
    """Loads what `save_state` wrote.

    The tensors are memory-mapped, so that a rank reads only its own shards. Copy any tensor that must outlive the
    files.
    """
    tensors = {name: tensor for file in files_of(stem) for name, tensor in load_file(file).items()}

    def decode(value: dict[str, Any]) -> Any:
        match value:
            case {"$tensor": name}:
                return tensors[name]
            case {"$array": name}:
                return tensors[name].numpy().copy()
            case {"$tuple": items}:
                return tuple(items)
            case {"$items": items}:
                return dict(items)
        return value

    return json.loads(stem.with_suffix(".json").read_text(), object_hook=decode)
