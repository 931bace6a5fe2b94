"""Records which experts the sampler chose for each token that it fed, for router replay.

Without `router_replay`, nothing here does any work.
"""

from collections import abc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor

from trunkline.model.policy import Policy
from trunkline.sampling.sampler import Sequence
from trunkline.sampling.scheduler import Branch
from trunkline.tree.layout import Tree
from trunkline.types import Routes


@contextmanager
def _recording(policy: Policy, use: Callable[[Tensor], object]) -> Iterator[None]:
    """Calls `use` with the [T, L, k] routes of the one forward pass that runs in the context."""
    if not (policy.routers and policy.routers.replays):
        yield
        return
    with policy.routers.recording(policy.model) as latest:
        yield
        use(latest())


class RouteLog:
    """Writes routes into a stream's sequences. Each method gives the context for one kind of forward pass."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._prompts: dict[int, Routes] = {}  # by the cache slot of the prompt

    def prefilling(
        self, branches: abc.Sequence[Branch], tree: Tree, past: int, past_slot: int | None
    ) -> AbstractContextManager[None]:
        """`tree` holds the branches' prompts. Its first `past` tokens are not fed, but copied from `past_slot`."""

        def note(fed: Routes) -> None:
            routes = np.concatenate([self._prompts[past_slot or 0][:past], fed]) if past else fed
            for branch, path in zip(branches, tree.paths, strict=True):
                self._prompts[branch.prompt_slot] = routes[path]
                _write(branch, 0, self._prompts[branch.prompt_slot])

        return self._on_host(note)

    def decoding(self, branches: abc.Sequence[Branch]) -> AbstractContextManager[None]:
        """The pass feeds each branch's newest token."""
        return self._feeding(branches, lambda branch: len(branch.tokens) - 1)

    def resuming(self, branches: abc.Iterable[Branch]) -> AbstractContextManager[None]:
        """The pass feeds each branch's tokens that are not cached, one branch after another."""
        return self._feeding(branches, lambda branch: branch.cached)

    def _feeding(self, branches: abc.Iterable[Branch], first: Callable[[Branch], int]) -> AbstractContextManager[None]:
        def note(fed: Routes) -> None:
            for branch in branches:
                own, fed = np.split(fed, [len(branch.tokens) - first(branch)])
                _write(branch, len(branch.prompt) + first(branch), own)

        return self._on_host(note)

    def _on_host(self, note: Callable[[Routes], None]) -> AbstractContextManager[None]:
        return _recording(self._policy, lambda routes: note(routes.cpu().numpy()))


def _write(branch: Branch, start: int, routes: Routes) -> None:
    rows = list(routes)
    for seq in branch.sequences:
        seq.routes[start:] = rows


class RouteBuffer:
    """Holds the routes of B sequences for S steps on the device, at an address that a CUDA graph can write to."""

    def __init__(self, policy: Policy, size: int, steps: int) -> None:
        self._policy, self._routes = policy, None
        if (routers := policy.routers) and routers.replays:
            shape = steps, size, len(routers.names), routers.top_k
            self._routes = torch.zeros(shape, dtype=torch.int16, device=policy.device)

    def decoding(self, at: Tensor) -> AbstractContextManager[None]:
        """Returns the context for the forward pass of the step whose [1] index is `at`."""
        return _recording(self._policy, lambda new: self._routes is None or self._routes.index_copy_(0, at, new[None]))

    def unload(self, sequences: abc.Sequence[Sequence]) -> None:
        """Gives the sequences the routes of the tokens that were fed. Call it once they have their new tokens."""
        if self._routes is not None:
            routes = self._routes.cpu().numpy().copy()  # on a CPU, the next steps would overwrite it
            for index, seq in enumerate(sequences):
                seq.routes += list(routes[: len(seq.prompt) + len(seq.tokens) - 1 - len(seq.routes), index])
