"""ILQL's heads: a value for each state, a value for each token in it, and the sampling scores that they give."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trunkline.model.head import Head
from trunkline.model.heads import ValueHead, mlp, stored_heads
from trunkline.model.policy import Policy
from trunkline.model.sharding.shards import local
from trunkline.tree.batch import Batch
from trunkline.tree.transfer import indices_to_device


class QHeads(nn.Module):
    """Vocabulary-wide heads, each with a frozen target that trails it."""

    def __init__(self, width: int, vocabulary: int, count: int) -> None:
        super().__init__()
        self.online: Any = nn.ModuleList(mlp(width, vocabulary) for _ in range(count))
        self.targets: Any = deepcopy(self.online).requires_grad_(False)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[N, 3, heads]: each target token's Q, its log-prob with Q as the logits, and its Q under the frozen copy.

        A Q is one row of the last layer, and the log-softmax runs in chunks, so [N, vocabulary] never exists.
        """
        hidden, columns = hidden.float(), []
        distinct, places = np.unique(batch.source, return_inverse=True)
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
        """[rows, hidden] to [rows, vocabulary]."""
        return torch.stack([target(hidden).float() for target in self.targets]).amin(0)

    @torch.no_grad()
    def sync(self, alpha: float) -> None:
        targets, online = (list(map(local, heads.parameters())) for heads in (self.targets, self.online))
        torch._foreach_lerp_(targets, online, alpha)


def ilql_heads(policy: Policy, two_qs: bool) -> dict[str, nn.Module]:
    return {"value": ValueHead(policy.width), "q": QHeads(policy.width, policy.head.vocabulary, 1 + two_qs)}


def stored_q_heads(folder: str | Path) -> int:
    """How many Q heads the folder holds."""
    return len({name.split(".")[2] for name in stored_heads(folder) if name.startswith("q.online.")})


def guided_scores(heads: Any, beta: float, hidden: Tensor, logits: Tensor) -> Tensor:
    """log π + β (Q − V), as [rows, vocabulary]. With its first two arguments bound, it is a sampler's hook."""
    hidden = hidden.float()
    advantage = heads["q"].lowest_target(hidden) - heads["value"].layers(hidden).float()
    return logits.float().log_softmax(-1) + beta * advantage


def _read(layer: nn.Linear, inner: Tensor, action: Tensor) -> Tensor:
    """[N]: one output of `layer` for each row of `inner`."""
    return (inner.float() * layer.weight.index_select(0, action)).sum(-1) + layer.bias.index_select(0, action)
