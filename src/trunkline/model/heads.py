"""Heads that read a policy's hidden states beside its own output layer, and the file that holds them.

A head is called with the [flat positions, hidden] states and the batch, and gives a row for each target.
"""

from contextlib import AbstractContextManager
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from trunkline.errors import TrunklineError
from trunkline.model.policy import Policy
from trunkline.tree.batch import Batch

FILE = "heads.safetensors"


def mlp(width: int, outputs: int) -> nn.Sequential:
    """trlX's shape."""
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, outputs))


class ValueHead(nn.Module):
    """The value of the state in which each target is chosen. Its gradient reaches the trunk."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = mlp(width, 1)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.layers(hidden[batch.source].float())[:, 0].float()


class ValueModel(nn.Module):
    """The same from a model of its own, which takes the policy's batches."""

    def __init__(self, backbone: Policy, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def running(self, batch: Batch) -> AbstractContextManager[None]:
        return self.backbone.running(batch)

    def forward(self, _: Tensor, batch: Batch) -> Tensor:
        return self.head(self.backbone.hidden_states(batch)[batch.source].float())[:, 0].float()


def save_heads(heads: nn.ModuleDict, folder: Path) -> None:
    if heads:
        save_file({name: w.detach().contiguous() for name, w in heads.named_parameters()}, folder / FILE)
    else:
        (folder / FILE).unlink(missing_ok=True)


def stored_heads(folder: str | Path) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in the folder's heads, if it has any."""
    if not (Path(folder) / FILE).is_file():
        return {}
    with safe_open(Path(folder) / FILE, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def heads_fit(heads: nn.ModuleDict, folder: str | Path) -> bool:
    return stored_heads(folder) == {name: tuple(weight.shape) for name, weight in heads.named_parameters()}


def load_heads(heads: nn.ModuleDict, folder: str | Path) -> None:
    if not heads_fit(heads, folder):
        raise TrunklineError(f"{folder} was written with other heads. Use the method and options that it began with.")
    if heads:
        with safe_open(Path(folder) / FILE, "pt") as file:
            for name, weight in heads.named_parameters():
                weight.data.copy_(file.get_tensor(name))
