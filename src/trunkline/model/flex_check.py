"""Checks at load that FlexAttention compiles for this model's layers, and gives what plain attention gives."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trunkline.model.policy import Policy
from trunkline.tree.attention import LayerSpec, TreeAttention
from trunkline.tree.flex import BLOCK, FlexTreeAttention
from trunkline.tree.hook import Attention, Unsupported
from trunkline.tree.layout import build_tree

# Relative error that rounding alone stays under. That of fp32 allows for TF32 products.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
Kind = tuple[LayerSpec, tuple[tuple[int, int], ...]]  # a layer, and the heads and width of its query, key and value


def layer_kinds(policy: Policy) -> set[Kind]:
    tree, kinds = build_tree([np.arange(2)]), set[Kind]()

    def record(query: Tensor, key: Tensor, value: Tensor, layer: LayerSpec) -> Tensor:
        kinds.add((layer, tuple((x.shape[1], x.shape[3]) for x in (query, key, value))))
        return TreeAttention(tree, tuned=False)(query, key, value, layer)

    with policy.autocast():
        policy.extend(tree.ids, tree.positions, record)
    return kinds


def check_flex(kinds: set[Kind], dtype: torch.dtype, device: torch.device) -> None:
    """Outputs and gradients, on made-up values over a tree with full, partial and empty blocks."""
    trunk = np.zeros(2 * BLOCK + 20, dtype=np.int64)
    tree = build_tree([np.append(trunk, [1] * 120), np.append(trunk, [2] * 50), np.full(40, 3)])
    generator = torch.Generator().manual_seed(0)
    for layer, shapes in kinds:
        within = replace(layer, window=layer.window and min(layer.window, 2 * BLOCK + 40))  # so that it shows
        values = [
            torch.randn(1, heads, len(tree), width, generator=generator).to(device, dtype)
            for heads, width in (*shapes, (shapes[0][0], shapes[2][1]))
        ]
        ours = _results(FlexTreeAttention(tree, tuned=False).compiled, within, values)
        plain = _results(TreeAttention(tree, tuned=False), within, [x.float() for x in values])
        for name, found, expected in zip(("output", *["gradient"] * 3), ours, plain, strict=True):
            error = float((found.float() - expected).norm() / expected.norm())
            if not error <= TOLERANCE[dtype]:
                raise Unsupported(f"its {name} differs from the plain one by {error:.1e}")


def _results(attention: Attention, layer: LayerSpec, values: list[Tensor]) -> list[Tensor]:
    """`values` are the query, the key, the value and the output's gradient."""
    query, key, value = inputs = [x.detach().requires_grad_() for x in values[:3]]
    with torch.enable_grad():
        output = attention(query, key, value, layer)
    return [output.detach(), *torch.autograd.grad(output, inputs, values[3].transpose(1, 2))]
