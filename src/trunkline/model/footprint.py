"""The sizes of a model's tensors. They are read from its modules, so a skeleton gives what the loaded model does."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trunkline.cpu import linear
from trunkline.cpu.check import usable
from trunkline.model.activations import (
    Pass,
    attention_layers,
    attention_widths,
    expert_weights,
    features,
    has_adapted_experts,
    inner_width,
    is_trained,
    kept_bytes,
)
from trunkline.model.architecture import media_paths
from trunkline.model.head import ACCELERATOR_CHUNK_LOGITS, CHUNK_LOGITS, KEPT_CHUNKS
from trunkline.model.heads import ValueModel
from trunkline.model.policy import Policy
from trunkline.model.precision import HALF
from trunkline.model.recognise import Gated, has_projections, recognise
from trunkline.model.sharding.blocks import blocks_of
from trunkline.model.sharding.tensor_files import size_of
from trunkline.model.wrappers import base_of, is_peft

# On a CPU a larger micro-batch or cache is no faster, so each gets this much however large the machine is.
CPU_WORKING_BYTES = 2050 * 10**6
END_TENSORS = 3  # as wide as the residual stream, which the last norm and the head keep
SOFTMAX_TENSORS = 6  # as large as the logits and alive at once in torch's operations; our CPU kernel needs two


def value_models(policy: Policy) -> list[Policy]:
    return [head.backbone for head in policy.heads.values() if isinstance(head, ValueModel)]


@dataclass(frozen=True)
class _Block:
    weights: int
    halves: int  # those of them that are in half precision
    kept: int  # of each token, for the backward pass
    copies: int  # of its weights, which the forward makes and the backward pass needs


class Footprint:
    """Of a policy and its heads on a device of one kind, for rows of up to `length` tokens. Sizes are in bytes.

    A value model has a footprint of its own.
    """

    def __init__(self, policy: Policy, device: str, length: int = 1, dropout: bool = False) -> None:
        self._policy, self._width, configs = policy, policy.embedding_shape[1], policy.layer_configs
        kernels = device == "cpu" and policy.dtype == torch.float32 and policy.trains_tuned and usable()
        fused_norms = kernels or (device == "cuda" and policy.trains_tuned)
        self.run = Pass(device, policy.dtype, length, dropout, policy.fallback is not None, kernels, fused_norms)
        critics = {weight for critic in value_models(policy) for weight in critic.parameters()}
        weights = [weight for weight in policy.parameters() if weight not in critics]
        trained = [4 * weight.numel() for weight in weights if weight.requires_grad]
        self.weights, self.trained, self.largest_trained = size_of(weights), sum(trained), max(trained, default=0)
        tables = {module.weight for module in policy.model.modules() if isinstance(module, nn.Embedding)}
        self.trained_embeddings = sum(4 * table.numel() for table in tables if table.requires_grad)
        self.parameters = sum(weight.numel() for weight in weights)
        self.can_checkpoint = bool(base_of(policy.model).supports_gradient_checkpointing)

        blocks = _text_blocks(base_of(policy.model))
        layers = list(zip(blocks, configs if len(configs) == len(blocks) else configs[:1] * len(blocks), strict=True))
        self._blocks = [
            _Block(
                size_of(block.parameters()),
                _half_size(block),
                kept_bytes(block, config, self._width, self.run),
                self._copies(block),
            )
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
    def block_per_token(self) -> int:
        """The most that one block keeps of a token. A forward without gradients needs about as much."""
        return max(block.kept for block in self._blocks)

    def kept_per_token(self, checkpointing: bool) -> int:
        """Returns what the forward pass leaves of each token for the backward pass."""
        head, stream = self._policy.head, 4 * self._width
        blocks = len(self._active) * stream if checkpointing else sum(block.kept for block in self._active)
        return blocks + END_TENSORS * stream + (2 * 4 * head.vocabulary if head.layer is None else 0)

    def backward_per_token(self, checkpointing: bool) -> int:
        """The gradients that pass through a block are about half of what it keeps, which it may first compute again."""
        return self.block_per_token // 2 + (self.block_per_token if checkpointing else 0)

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

    def probe_copies(self) -> int:
        """The probe makes fp32 copies of the half-precision weights of the head and of one block at a time."""
        head = self._policy.head.layer
        return 2 * (_half_size(head) if head else 0) + 2 * max(block.halves for block in self._blocks)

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
        return 2 if self.run.device == "cpu" and usable() else SOFTMAX_TENSORS

    def _copies(self, module: nn.Module) -> int:
        """Autocast copies each fp32 weight of a product, and an adapter on experts adds itself to a copy of them."""
        merged = size_of(expert_weights(module)) if has_adapted_experts(module) else 0
        return merged + (size_of(_fp32_products(module)) // 2 if self.run.half else 0)


def _half_size(module: nn.Module) -> int:
    return size_of(weight for weight in module.parameters() if weight.dtype in HALF)


def _fp32_products(module: nn.Module) -> list[Tensor]:
    weights = (one._parameters.get("weight") for one in module.modules() if features(one))
    return [weight for weight in weights if weight is not None and weight.dtype == torch.float32]


def _text_blocks(model: Any) -> list[nn.Module]:
    """A model whose layers share weights counts as one block."""
    towers = tuple(f"{path}." for path in media_paths(model))
    return [block for name, block in blocks_of(model).items() if not name.startswith(towers)] or [model]
