"""Runs forward passes without gradients on sharded weights.

A strategy's hooks expect every rank to make the same passes, which is not true of sampling and scoring. So these run on
the *gathered model*: a second copy of the modules that has no weights of its own. It gathers a block's weights from the
other ranks when it reaches the block, or gathers all weights at once.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from trunkline import distributed
from trunkline.model.sharding.blocks import blocks_of, empty_out, outside, placeholder, read_in
from trunkline.model.sharding.shards import SHARD, Shard, shard_of, whole

LIVE = 0
_copies: "WeakKeyDictionary[nn.Module, Any]" = WeakKeyDictionary()  # each sharded model's gathered copy


class GatheredModel:
    def __init__(self, policy: Any, blocks: Sequence[nn.Module], block_dtype: torch.dtype | None = None) -> None:
        """Create it before `policy` is sharded. If `block_dtype` is given, blocks are gathered in that dtype."""
        same = [
            policy.origin,
            *policy.buffers(),
            *(module.config for module in policy.modules() if "config" in vars(module)),
        ]
        memo: dict[int, Any] = {id(shared): shared for shared in same}
        for weight in policy.parameters():
            memo[id(weight)] = nn.Parameter(placeholder(weight.shape, weight.dtype, policy.device), False)
        self.policy: Any = copy.deepcopy(policy, memo)
        _copies[policy.model] = self.policy.model
        copies = [memo[id(block)] for block in blocks]
        # Weights that are fetched together: those outside the blocks, and then each block's.
        self._units = [outside(self.policy, copies), *(list(block.parameters()) for block in copies)]
        for number, block in enumerate(copies, 1):
            block.register_forward_pre_hook(partial(self._enter, number))
            block.register_forward_hook(partial(self._leave, number), always_call=True)
            for weight in block.parameters():
                empty_out(weight, block_dtype)
        self._names = {id(weight): name for name, weight in self.policy.named_parameters()}
        self._sharded, self._source = policy, LIVE
        self._sources: list[Mapping[str, Any]] = [{}]  # the `LIVE` source overrides no weight
        self._held: dict[int, list[Tensor]] = {}  # by unit, the values that stay between forwards
        self._ask = distributed.Service(self._gather)

    def add_source(self, weights: Mapping[str, Any]) -> int:
        """Registers shards, by their names in the model, that can replace the live weights. Returns the source's id."""
        self._sources.append({f"model.{name}": weight for name, weight in weights.items()})
        return len(self._sources) - 1

    @contextmanager
    def gathered(self, source: int | None = None, *, whole: bool = False) -> Iterator[None]:
        """Lets the copy run inside the context.

        It holds the weights outside the blocks, or with `whole` all of them.
        """
        source_before, held_before = self._source, self._held
        wanted = range(len(self._units) if whole else 1)
        try:
            if source is not None and source != self._source:
                self._source, self._held = source, {}
            self._held = self._held | {unit: self._fetch(unit) for unit in wanted if unit not in self._held}
            self._show(self._held.keys() | held_before.keys())
            yield
        finally:
            touched = self._held.keys() | held_before.keys()
            self._source, self._held = source_before, held_before
            self._show(touched)

    def _show(self, units: set[int]) -> None:
        for unit in units:
            self._put(unit, self._held.get(unit))

    def _enter(self, unit: int, *_: Any) -> None:
        if unit not in self._held:
            self._put(unit, self._fetch(unit))

    def _leave(self, unit: int, *_: Any) -> None:
        if unit not in self._held:
            self._put(unit, None)

    def _put(self, unit: int, values: list[Tensor] | None) -> None:
        for at, weight in enumerate(self._units[unit]):
            if values is None:
                empty_out(weight)
            else:
                weight.data = values[at]

    def _fetch(self, unit: int) -> list[Tensor]:
        return self._ask(self._source * len(self._units) + unit)

    def _gather(self, key: int) -> list[Tensor]:
        source, unit = divmod(key, len(self._units))
        values = []
        for weight in self._units[unit]:
            name = self._names[id(weight)]
            shard = shard_of(self._sources[source].get(name) or self._sharded.get_parameter(name))
            assert isinstance(shard, Shard)
            values.append(shard.gather(weight.dtype).to(weight.device))
        return values


@contextmanager
def unsharded(model: nn.Module, names: Sequence[str]) -> Iterator[Any]:
    """Yields the gathered copy of `model`, with values only for the named weights. Every rank must call it."""
    weights = [_copies[model].get_parameter(name) for name in names]
    before = [weight.data for weight in weights]
    try:
        for name, weight in zip(names, weights, strict=True):
            own = model.get_parameter(name)
            weight.data = whole(own).to(weight.device)
            weight.requires_grad = own.requires_grad
        yield _copies[model]
    finally:
        for weight, data in zip(weights, before, strict=True):
            weight.data, weight.requires_grad = data, False


def shard_frozen(policy: Any) -> None:
    """Shards a model that only scores, and so needs no training strategy."""
    blocks = list(blocks_of(policy).values())
    policy.gathered_model = GatheredModel(policy, blocks)
    for unit in (*blocks, policy):
        read_in(unit)
        for weight in unit.parameters():
            if not hasattr(weight, SHARD):
                setattr(weight, SHARD, Shard.cut_from(weight.data))
                empty_out(weight)
