"""The sizes of a model's tensors. They are read from its modules, so a skeleton gives what the loaded model does."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trunkline.kernels.check import usable
from trunkline.model import linear
from trunkline.model.activations import (
    Pass,
    attention_layers,
    attention_widths,
    expert_weights,
    features,
    inner_width,
    is_trained,
    kept_bytes,
)
from trunkline.model.architecture import media_paths
from trunkline.model.blocks import blocks_of
from trunkline.model.head import ACCELERATOR_CHUNK_LOGITS, CHUNK_LOGITS, KEPT_CHUNKS
from trunkline.model.heads import ValueModel
from trunkline.model.policy import Policy
from trunkline.model.recognise import Gated, has_projections, recognise
from trunkline.model.tensor_files import size_of
from trunkline.model.wrappers import base_of, is_peft

# On a CPU a larger micro-batch or cache is no faster, so each gets this much however large the machine is.
CPU_WORKING_BYTES = 2050 * 10**6
SOFTMAX_TENSORS = 6  # as large as the logits and alive at once in torch's operations; our CPU kernel needs half


@dataclass(frozen=True)
class _Block:
    weights: int
    kept: int  # of each token, for the backward pass
    copies: int  # of its weights, which the forward makes and the backward pass needs


class Footprint:
    """Of a policy and its heads on a device of one kind, for rows of up to `length` tokens. Sizes are in bytes.

    A value model has a footprint of its own.
    """

    def __init__(self, policy: Policy, device: str, length: int = 1, dropout: bool = False) -> None:
        self._policy, self._width, configs = policy, policy.embedding_shape[1], policy.layer_configs
        kernels = device == "cpu" and policy.dtype == torch.float32 and policy.trains_tuned and usable()
        self.run = Pass(device, policy.dtype, length, dropout, policy.fallback is not None, kernels)
        heads = [head.head if isinstance(head, ValueModel) else head for head in policy.heads.values()]
        self._modules = nn.ModuleList([policy.model, *heads])
        weights = list(self._modules.parameters())
        trained = [4 * weight.numel() for weight in weights if weight.requires_grad]
        self.weights, self.trained, self.largest_trained = size_of(weights), sum(trained), max(trained, default=0)
        self.parameters = sum(weight.numel() for weight in weights)
        self.can_checkpoint = bool(base_of(policy.model).supports_gradient_checkpointing)

        blocks = _text_blocks(base_of(policy.model))
        layers = list(zip(blocks, configs if len(configs) == len(blocks) else configs[:1] * len(blocks), strict=True))
        self._blocks = [
            _Block(size_of(block.parameters()), kept_bytes(block, config, self._width, self.run), self._copies(block))
            for block, config in layers
        ]
        # Autograd keeps nothing below the first trained weight.
        starts = [is_trained(policy.model.get_input_embeddings()), *map(is_trained, blocks), True]
        self._active = self._blocks[max(0, starts.index(True) - 1) :] or self._blocks[-1:]
        keys = sum(len(attention_layers(block)) * attention_widths(one, self._width)[2] for block, one in layers)
        self.cache_per_token = 2 * (keys or self._width) * policy.dtype.itemsize

    @property
    def largest_block(self) -> int:
        return max(block.weights for block in self._blocks)

    @property
    def outside_blocks(self) -> int:
        return self.weights - sum(block.weights for block in self._blocks)

    @property
    def forward_per_token(self) -> int:
        """Without gradients, one block's tensors are alive at a time."""
        return max(block.kept for block in self._blocks)

    def activations_per_token(self, checkpointing: bool) -> int:
        """The backward pass through a block needs about as much again as that block has kept."""
        policy, block = self._policy, self.forward_per_token
        kept = len(self._active) * 4 * self._width + block if checkpointing else sum(one.kept for one in self._active)
        whole_logits = 2 * 4 * policy.head.vocabulary if policy.head.layer is None else 0
        return kept + block + whole_logits

    def copies(self, checkpointing: bool) -> int:
        """Returns the size of the weights' copies that the blocks keep for the backward pass."""
        copies = [block.copies for block in self._active]
        return max(copies) if checkpointing else sum(copies)

    def head_copies(self) -> int:
        """The head casts its weight once, and adds up a gradient of its own beside the one on the weight."""
        layer = self._policy.head.layer
        if layer is None:
            return 0
        gradient = sum(weight.numel() for weight in layer.parameters() if weight.requires_grad)
        return self._copies(layer) + gradient * (6 if self.run.half else 4)

    def logits(self, targets: int) -> int:
        """Returns what the head holds at once for a micro-batch with so many targets."""
        device, vocabulary = self.run.device, self._policy.head.vocabulary
        chunk = min(targets * vocabulary, CHUNK_LOGITS.get(device, ACCELERATOR_CHUNK_LOGITS))
        kept = min(targets * vocabulary, KEPT_CHUNKS.get(device, 0) * chunk)
        return 4 * (kept + chunk * self._softmax_tensors)

    def sampled_logits(self, rows: int) -> int:
        return 4 * rows * self._policy.head.vocabulary * self._softmax_tensors

    def sampling_copies(self) -> int:
        """The sampler casts fp32 weights once for a rollout, and in fp32 on a CPU it packs them."""
        model = self._policy.model
        sizes = [weight.numel() for weight in _fp32_products(model)]
        if self.run.half:
            return 2 * sum(sizes)
        return 4 * sum(size for size in sizes if size >= linear.MIN_WEIGHTS) if self.run.device == "cpu" else 0

    def fastest_on_cpu(self, checkpointing: bool) -> int:
        """Returns the tokens past which a larger micro-batch is no faster on a CPU. The formula follows timings."""
        model, width, configs = self._policy.model, self._width, self._policy.layer_configs
        inner = max(inner_width(one, width) * (getattr(one, "num_experts_per_tok", None) or 1) for one in configs)
        mlps = list(filter(has_projections, model.modules()))
        if not (self.run.kernels and mlps and all(isinstance(recognise(mlp), Gated) for mlp in mlps)):
            layer = 12 * width * 4 + 4 * inner * self.run.dtype.itemsize
        elif linear.mkl_is_slow() and not is_peft(model):
            layer = 4 * (5 * width + 2 * inner)
        else:
            layer = 4 * (7 * width + 3 * inner)
        return CPU_WORKING_BYTES // (len(configs) * width * 4 + 2 * layer if checkpointing else len(configs) * layer)

    @property
    def _softmax_tensors(self) -> int:
        return SOFTMAX_TENSORS // 2 if self.run.device == "cpu" and usable() else SOFTMAX_TENSORS

    def _copies(self, module: nn.Module) -> int:
        """Autocast copies each fp32 weight of a product, and an adapter on experts adds itself to a copy of them."""
        experts = expert_weights(module)
        adapted = any(type(one).__name__ == "ParamWrapper" for one in module.modules())
        merged = sum(weight.numel() for weight in experts) * self.run.dtype.itemsize if adapted else 0
        cast = [*_fp32_products(module), *(w for w in experts if w.dtype == torch.float32 and not adapted)]
        return merged + (2 * sum(weight.numel() for weight in cast) if self.run.half else 0)


def _fp32_products(module: nn.Module) -> list[Tensor]:
    weights = (one._parameters.get("weight") for one in module.modules() if features(one))
    return [weight for weight in weights if weight is not None and weight.dtype == torch.float32]


def _text_blocks(model: Any) -> list[nn.Module]:
    """A model whose layers share weights counts as one block."""
    towers = tuple(f"{path}." for path in media_paths(model))
    return [block for name, block in blocks_of(model).items() if not name.startswith(towers)] or [model]
