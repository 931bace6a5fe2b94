"""Defines the value and Q heads that read a policy's hidden states, and saves and loads them.

A head is called with the [flat positions, hidden] states and the batch, and returns one row for each target.
"""

from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from trunkline import distributed
from trunkline._util.files import HEADS
from trunkline.errors import TrunklineError
from trunkline.model.head import Head
from trunkline.model.policy import Policy
from trunkline.model.sharding.shards import (
    STORED,
    StoredTensors,
    files_of,
    fill,
    is_sharded,
    local,
    shape_of,
    size_of,
    whole_weights,
    write_spread,
)
from trunkline.tree.batch import Batch
from trunkline.tree.transfer import indices_to_device, to_device


def mlp(width: int, outputs: int) -> nn.Sequential:
    """Builds a two-layer head with the same shape as trlX's."""
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, outputs))


class ValueHead(nn.Module):
    """Predicts the value of the state in which each target is chosen. Its gradient reaches the policy's layers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = mlp(width, 1)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return _values(self.layers, hidden, batch)


class ValueModel(nn.Module):
    """Predicts values with a separate model, which reads the same batches as the policy."""

    def __init__(self, backbone: Policy, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, _: Tensor, batch: Batch) -> Tensor:
        return _values(self.head, self.backbone.hidden_states(batch), batch)


def _values(head: nn.Module, hidden: Tensor, batch: Batch) -> Tensor:
    """Returns the [N] values in fp32, because an advantage is a difference of close values."""
    with torch.autocast(hidden.device.type, enabled=False):
        return head(hidden[to_device(batch.hidden_index, hidden.device)].float())[:, 0]


def save_heads(heads: nn.ModuleDict, folder: Path) -> None:
    """Writes the heads to `folder`. If they are sharded, as a large value model may be, every rank must call it."""
    if is_sharded(heads):
        write_spread(whole_weights(heads), size_of(heads.parameters()), folder / HEADS)
    elif heads and distributed.rank() == 0:
        save_file({name: w.contiguous() for name, w in whole_weights(heads)}, folder / f"{HEADS}.safetensors")


def head_files(folder: str | Path) -> list[Path]:
    return files_of(Path(folder) / HEADS)


def stored_heads(folder: str | Path) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor in the folder's heads. The result is empty if there are none."""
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


class QHeads(nn.Module):
    """ILQL's Q heads, with one output for each token. Each has a frozen target network that follows it slowly."""

    def __init__(self, width: int, vocabulary: int, count: int) -> None:
        super().__init__()
        self.online: Any = nn.ModuleList(mlp(width, vocabulary) for _ in range(count))
        self.targets: Any = deepcopy(self.online).requires_grad_(False)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Returns [N, 3, heads]: each target's Q, its log-prob with Q as the logits, and its Q in the target network.

        A Q needs one row of the last layer, and the log-softmax runs in chunks, so [N, vocabulary] is never stored.
        """
        hidden, columns = hidden.float(), []
        distinct, places = np.unique(batch.hidden_index, return_inverse=True)
        rows, state_of, action = indices_to_device((distinct, places, batch.target), hidden.device)
        states = hidden.index_select(0, rows)
        for online, target in zip(self.online, self.targets, strict=True):
            inner, last = online[:-1](states), online[-1]
            logprobs = Head(last, last.out_features).score(inner, places, batch.target, 1.0)[0]
            with torch.no_grad():
                trailing = _read(target[-1], target[:-1](states)[state_of], action)
            columns.append(torch.stack([_read(last, inner.index_select(0, state_of), action), logprobs, trailing], 1))
        return torch.stack(columns, 2)

    def lowest_target(self, hidden: Tensor) -> Tensor:
        """Returns the [rows, vocabulary] minimum of the target networks' Q, for [rows, hidden] states."""
        return torch.stack([target(hidden).float() for target in self.targets]).amin(0)

    @torch.no_grad()
    def sync(self, alpha: float) -> None:
        targets, online = (list(map(local, heads.parameters())) for heads in (self.targets, self.online))
        torch._foreach_lerp_(targets, online, alpha)


def ilql_heads(policy: Policy, two_qs: bool) -> dict[str, nn.Module]:
    return {"value": ValueHead(policy.width), "q": QHeads(policy.width, policy.head.vocabulary, 2 if two_qs else 1)}


def stored_q_heads(folder: str | Path) -> int:
    """Returns the number of Q heads that the folder holds."""
    return len({name.split(".")[2] for name in stored_heads(folder) if name.startswith("q.online.")})


def guided_scores(heads: Any, beta: float, hidden: Tensor, logits: Tensor) -> Tensor:
    """Returns log π + β (Q − V), as [rows, vocabulary]. With its first two arguments bound, it is a `LogitsHook`."""
    hidden = hidden.float()
    advantage = heads["q"].lowest_target(hidden) - heads["value"].layers(hidden).float()
    return logits.float().log_softmax(-1) + beta * advantage


def _read(layer: nn.Linear, inner: Tensor, action: Tensor) -> Tensor:
    """Returns [N]: for each row of `inner`, the output of `layer` that `action` selects."""
    return (inner.float() * layer.weight.index_select(0, action)).sum(-1) + layer.bias.index_select(0, action)
