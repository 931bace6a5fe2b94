"""Heads that read a policy's hidden states beside its own output layer, and the file that holds them.

A head is called with the [flat positions, hidden] states and the batch, and gives a row for each target.
"""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from trunkline import distributed
from trunkline._util.files import HEADS
from trunkline.errors import TrunklineError
from trunkline.model.policy import Policy
from trunkline.model.sharding.shards import STORED, fill, is_sharded, shape_of, whole_weights
from trunkline.model.sharding.tensor_files import StoredTensors, files_of, size_of, write_spread
from trunkline.tree.batch import Batch
from trunkline.tree.transfer import to_device


def mlp(width: int, outputs: int) -> nn.Sequential:
    """trlX's shape."""
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, outputs))


class ValueHead(nn.Module):
    """The value of the state in which each target is chosen. Its gradient reaches the trunk."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = mlp(width, 1)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return _values(self.layers, hidden, batch)


class ValueModel(nn.Module):
    """The same from a model of its own, which takes the policy's batches."""

    def __init__(self, backbone: Policy, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, _: Tensor, batch: Batch) -> Tensor:
        return _values(self.head, self.backbone.hidden_states(batch), batch)


def _values(head: nn.Module, hidden: Tensor, batch: Batch) -> Tensor:
    """Computes in fp32, because an advantage is a difference of close values."""
    with torch.autocast(hidden.device.type, enabled=False):
        return head(hidden[to_device(batch.source, hidden.device)].float())[:, 0]


def save_heads(heads: nn.ModuleDict, folder: Path) -> None:
    """Sharded heads need every rank here, since a value model may be as large as the policy."""
    if is_sharded(heads):
        write_spread(whole_weights(heads), size_of(heads.parameters()), folder / HEADS)
    elif heads and distributed.rank() == 0:
        save_file({name: w.contiguous() for name, w in whole_weights(heads)}, folder / f"{HEADS}.safetensors")


def head_files(folder: str | Path) -> list[Path]:
    return files_of(Path(folder) / HEADS)


def stored_heads(folder: str | Path) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in the folder's heads, if it has any."""
    return StoredTensors(Path(folder) / HEADS).shapes


def heads_fit(heads: nn.ModuleDict, folder: str | Path) -> bool:
    return stored_heads(folder) == {name: shape_of(weight) for name, weight in heads.named_parameters()}


def load_heads(heads: nn.ModuleDict, folder: str | Path) -> None:
    if not heads_fit(heads, folder):
        raise TrunklineError(f"{folder} was written with other heads. Use the method and options that it began with.")
    stored = StoredTensors(Path(folder) / HEADS)
    for name, weight in heads.named_parameters():
        if hasattr(weight, STORED):
            setattr(weight, STORED, partial(stored.__getitem__, name))
        else:
            fill(weight, stored[name])
