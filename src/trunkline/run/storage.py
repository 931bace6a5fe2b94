"""Nested state to a JSON file and a safetensors file, and back. Nothing is pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from trunkline.errors import TrunklineError


def save_state(state: Any, stem: Path) -> None:
    """Takes JSON values, tuples, mappings with any keys, arrays and tensors."""
    tensors: dict[str, Tensor] = {}
    storages: set[int] = set()

    def store(tensor: Tensor) -> str:
        tensor = tensor.detach().contiguous()
        if tensor.untyped_storage().data_ptr() in storages:  # safetensors refuses shared memory
            tensor = tensor.clone()
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[name := str(len(tensors))] = tensor
        return name

    def encode(value: Any) -> Any:
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case Tensor():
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
            "numbers, text and tensors. Set save_only_model=True to go without it."
        )

    stem.with_suffix(".json").write_text(json.dumps(encode(state)))
    save_file(tensors, stem.with_suffix(".safetensors"))


def load_state(stem: Path) -> Any:
    tensors = load_file(stem.with_suffix(".safetensors"))

    def decode(value: dict[str, Any]) -> Any:
        match value:
            case {"$tensor": name}:
                return tensors[name].clone()  # off the mapped file, which a later save may delete
            case {"$array": name}:
                return tensors[name].numpy().copy()
            case {"$tuple": items}:
                return tuple(items)
            case {"$items": items}:
                return dict(items)
        return value

    return json.loads(stem.with_suffix(".json").read_text(), object_hook=decode)
