"""Checks at load that training on the tree gives the stock gradient, with the run's own gradient checkpointing.

The check takes one block at a time, while that block's forward pass is about to run. Only then are the block's weights
sure to be in memory and in fp32, and no gradient of the whole model is ever held.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trunkline.model.architecture import base_of
from trunkline.model.footprint import text_blocks
from trunkline.model.mixers import check_state_gradient
from trunkline.model.modes import training_mode
from trunkline.model.policy import Policy
from trunkline.model.probe import computing_in_fp32, failure_reason, retry_without_fast_layers, run_mixers, small_limits
from trunkline.tree.batch import Batch, TreeBatch, pack
from trunkline.tree.hook import Unsupported
from trunkline.types import Ints, Sample

# The largest relative error of a gradient that rounding can explain.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-2, torch.bfloat16: 5e-1}
SMALL_WEIGHT = 2**16  # only weights of up to this many values get a gradient; the input's gradient covers the rest
NEGLIGIBLE = 1e-3  # a gradient below this fraction of its block's is judged by its absolute error

Gradients = dict[tuple[nn.Module, str], Tensor]  # by block and weight; "" names the block's input


class _Done(Exception):
    """Ends a forward pass after the last block that is checked."""


def check_gradients(policy: Policy) -> None:
    """Moves `policy` to a slower layout if its gradient on the tree is wrong: unfolded mixers, or padded batches."""
    if policy.fallback or any(weight.is_inference() for weight in policy.parameters()):  # those cannot be trained
        return
    samples, mixers = _samples(policy), policy.mixers
    [batch] = pack(samples, 2**20, tree=True, whole=True)
    assert isinstance(batch, TreeBatch)
    blocks = list({_kind(block): block for block in text_blocks(base_of(policy.model))[::-1]}.values())
    paths, stock = dict(zip(batch.sample_ids, batch.tree.paths, strict=True)), Gradients()

    def compare() -> None:
        if not stock:
            with training_mode(policy.model, False):
                rows = [(pack([samples[row]], 2**20, tree=False, whole=True)[0], [paths[row]]) for row in paths]
                stock.update(_gradients(policy, blocks, rows, batch.size))
        with training_mode(policy.model, True, dropout=False), policy.running(batch):
            ours = _gradients(policy, blocks, [(batch, batch.tree.paths)], batch.size)
        error = _largest_error(ours, stock)
        if not error <= TOLERANCE[policy.rounding]:
            raise Unsupported(f"its gradient differs from the stock model's by {error:.1e}")

    with torch.inference_mode(False), torch.no_grad(), computing_in_fp32(policy), small_limits(policy):
        if mixers and not mixers.unfolded:
            with training_mode(policy.model, False):
                mixers.unfolded = failure_reason(partial(run_mixers, policy, samples[0], check_state_gradient))
        problem = failure_reason(partial(retry_without_fast_layers, policy, compare))
        if problem and mixers and not mixers.unfolded:
            mixers.unfolded = problem
            problem = failure_reason(compare)
    policy.fallback = problem


def _samples(policy: Policy) -> list[Sample]:
    """Returns rows whose tree has two roots, and runs of a single token both before a fork and after one."""
    rows = policy.embedding_shape[0]
    ids = np.random.default_rng(0).permutation(np.arange(rows // 8, rows // 8 + 21) % rows)
    sequences = [ids[:11], np.append(ids[:5], ids[11]), np.append(ids[:6], ids[12:15]), ids[15:21]]
    return [Sample.of(sequence[:1], sequence[1:]) for sequence in sequences]


def _kind(block: nn.Module) -> tuple[Any, ...]:
    """Returns what tells blocks apart. The first block of each kind is checked."""

    def describe(module: nn.Module) -> tuple[Any, ...]:
        settings = (item for item in vars(module).items() if isinstance(item[1], bool | str))
        return type(module), "forward" in vars(module), len(module._forward_hooks), *settings

    return tuple(map(describe, block.modules()))


def _gradients(
    policy: Policy, blocks: Sequence[nn.Module], passes: Sequence[tuple[Batch, Sequence[Ints]]], size: int
) -> Gradients:
    """Returns the gradients of each block, summed over `passes`, for a fixed random gradient of its output.

    A pass is a batch and the paths of its rows in a tree of `size` tokens. It holds either the tree or one row.
    """
    found = Gradients()

    def differentiate(
        nodes: Tensor, rows: Tensor, left: set[nn.Module], block: nn.Module, args: Any, kwargs: Any
    ) -> None:
        hidden = (args[0] if args else kwargs["hidden_states"]).detach()
        with torch.enable_grad(), _training_small_weights(block) as weights:
            given = hidden.requires_grad_().clone()  # a block may write to its input
            output = (
                block.forward(given, *args[1:], **kwargs)
                if args
                else block.forward(**kwargs | {"hidden_states": given})
            )
            output = _by_token(output if isinstance(output, Tensor) else output[0], len(nodes))
            noise = torch.randn(size, output.shape[1], generator=torch.Generator().manual_seed(0)).to(output.device)
            (output * noise[nodes] * rows[:, None]).sum().backward()
            assert hidden.grad is not None
            of_input = _by_token(hidden.grad, len(nodes))
            own = {"": of_input.new_zeros(size, of_input.shape[1]).index_copy(0, nodes, of_input)}
            own |= {name: weight.grad.float() for name, weight in weights.items() if weight.grad is not None}
        found.update({(block, name): found.get((block, name), 0) + gradient for name, gradient in own.items()})
        left.discard(block)
        if not left:
            raise _Done

    for batch, paths in passes:
        nodes, rows = np.unique(np.concatenate(paths), return_counts=True)  # a shared token counts for each of its rows
        hook = partial(differentiate, policy.tensor(nodes), policy.tensor(rows), set(blocks))
        with ExitStack() as stack, suppress(_Done), policy.autocast():
            for block in blocks:
                stack.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            policy.hidden_states(batch)
    return found


def _by_token(states: Tensor, length: int) -> Tensor:
    """Returns one row's states as [length, values]. Some models keep several streams, in a dimension of their own."""
    axis = next(axis for axis in range(1, states.ndim) if states.shape[axis - 1 : axis + 1] == (1, length))
    return states.movedim(axis, 0).flatten(1).float()


@contextmanager
def _training_small_weights(block: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """Replaces the block's weights by twins that share their memory, and yields the small twins, which are trained.

    The real weights keep their gradient, their `requires_grad` and their hooks out of it.
    """
    twins = {
        weight: nn.Parameter(weight.detach(), weight.numel() <= SMALL_WEIGHT)
        for weight in block.parameters()
        if type(weight) is nn.Parameter and weight.is_floating_point()
    }
    before = [(module._parameters, dict(module._parameters)) for module in block.modules()]
    try:
        for table, weights in before:
            table.update({name: twins[weight] for name, weight in weights.items() if weight in twins})
        yield {name: weight for name, weight in block.named_parameters() if weight.requires_grad}
    finally:
        for table, weights in before:
            table.clear()
            table.update(weights)


def _largest_error(ours: Gradients, stock: Gradients) -> float:
    """Returns the largest relative error of any gradient. It is NaN if any of them is."""
    norms = {key: gradient.norm() for key, gradient in stock.items()}
    floors = {block: NEGLIGIBLE * max(norm for key, norm in norms.items() if key[0] is block) for block, _ in norms}
    errors = [(ours.get(key, 0) - stock[key]).norm() / (norm + floors[key[0]]) for key, norm in norms.items()]
    return float(torch.stack(errors).max()) if errors else 0.0
