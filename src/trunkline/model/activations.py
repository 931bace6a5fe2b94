"""Counts the bytes that a block keeps of each token for the backward pass, from its modules and without running it."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trunkline.cpu import linear
from trunkline.model.recognise import Gated, Norm, has_projections, recognise
from trunkline.tree.attention import MIN_BLOCK

MOST_GATHERED = 5  # copies of a row's keys in `TreeAttention`, whose blocks grow with their depth
RECURRENT_TENSORS = 8  # in fp32 and as wide as its projections; a fit to the torch code of Qwen3.5's layers


@dataclass(frozen=True)
class Pass:
    """How a training pass runs a model."""

    device: str
    dtype: torch.dtype
    length: int  # of the longest row
    dropout: bool
    padded: bool
    kernels: bool  # whether our CPU kernels stand in for norms, gates and attention
    fused_norms: bool  # by those kernels, or by torch's on CUDA

    @property
    def half(self) -> bool:
        return self.dtype != torch.float32


def features(module: Any) -> tuple[int, int] | None:
    """Returns the inputs and outputs of a linear layer of any kind, be it quantised or inside an adapter's wrapper."""
    if hasattr(module, "nf"):  # GPT-2's `Conv1D`
        return module.nx, module.nf
    sizes = getattr(module, "in_features", None), getattr(module, "out_features", None)
    return (sizes[0], sizes[1]) if isinstance(sizes[0], int) and isinstance(sizes[1], int) else None


def is_trained(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def expert_weights(block: nn.Module) -> list[nn.Parameter]:
    """Returns the [experts, ., .] weights of a mixture of experts."""
    return [weight for name, weight in block.named_parameters() if weight.ndim == 3 and "experts" in name]


def has_adapted_experts(block: nn.Module) -> bool:
    """PEFT wraps the module of a weight that is no layer."""
    return any(type(module).__name__ == "ParamWrapper" for module in block.modules())


def attention_layers(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if "Attention" in type(module).__name__ and _projections(module)]


def attention_widths(config: Any, width: int) -> tuple[int, int, int]:
    """Returns the number of query heads, and the width of one token's queries and of its keys over all heads."""
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        return 1, width, width
    kv_heads = getattr(config, "num_key_value_heads", None)
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or width // heads
    return heads, heads * size, (kv_heads if isinstance(kv_heads, int) else heads) * size


def inner_width(config: Any, width: int) -> int:
    sizes = (getattr(config, name, None) for name in ("intermediate_size", "n_inner", "ffn_dim", "d_ff"))
    return next((size for size in sizes if isinstance(size, int)), 4 * width)


def kept_bytes(block: nn.Module, config: Any, width: int, run: Pass) -> int:
    """`config` is that of the block's layer, and `width` that of the residual stream."""
    _, queries, keys = attention_widths(config, width)
    attention, total = attention_layers(block), 0
    for name, module in _used_modules(block, config).items():
        if "Norm" in type(module).__name__:
            per_head = {"q_norm": queries, "k_norm": keys, "v_norm": keys}
            total += per_head.get(name.rpartition(".")[2], width) * _norm_bytes(module, run)
        elif module in attention:
            total += _attention_bytes(module, config, width, run)
        elif any(isinstance(child, nn.Conv1d) for child in module.children()):
            total += RECURRENT_TENSORS * 4 * sum(outputs for _, (_, outputs) in _projections(module))
        elif isinstance(module, nn.Dropout) and module.p and run.dropout and "lora_dropout" not in name:
            total += width * _mask_bytes(run)
        if "lora_" not in name and not hasattr(module, "base_layer"):
            total += _input_bytes(module, run)
    return total + _mlp_bytes(block, config, width, run)


def _used_modules(block: nn.Module, config: Any) -> dict[str, nn.Module]:
    """Returns those that a token passes through. Where each expert is a module, that is only a few of them."""
    chosen = getattr(config, "num_experts_per_tok", None)
    return {
        name: module
        for name, module in block.named_modules()
        if not (chosen and (expert := re.search(r"\bexperts\.(\d+)", name)) and int(expert[1]) >= chosen)
    }


def _projections(module: nn.Module) -> list[tuple[Any, tuple[int, int]]]:
    return [(child, sizes) for child in module.children() if (sizes := features(child))]


def _norm_bytes(norm: nn.Module, run: Pass) -> int:
    """An RMS norm in torch keeps its input, and for its weight's gradient the normalised input too."""
    fused = isinstance(norm, nn.LayerNorm) or (run.fused_norms and isinstance(recognise(norm), Norm))
    return 8 if is_trained(norm) and not fused else 4


def _mask_bytes(run: Pass) -> int:
    """Only CUDA's dropout keeps a mask of one byte."""
    return 1 if run.device == "cuda" else 4


def _input_bytes(parent: nn.Module, run: Pass) -> int:
    """A trained linear layer keeps its input. Siblings share that, unless autocast or dropout gives each its own."""
    shared, own = set[int](), 0
    for layer, (inputs, _) in _projections(parent):
        if not is_trained(layer):
            continue
        drops = run.dropout and any(isinstance(one, nn.Dropout) and one.p for one in layer.modules())
        ranks = sum(outputs for _, (_, outputs) in _projections(layer.lora_A)) if hasattr(layer, "lora_A") else 0
        own += ranks * run.dtype.itemsize + (inputs * _mask_bytes(run) if drops else 0)
        if run.half or drops:
            own += inputs * run.dtype.itemsize
        elif not _makes_input_again(parent, layer, run):
            shared.add(inputs)
    return own + 4 * sum(shared)


def _makes_input_again(parent: nn.Module, layer: nn.Module, run: Pass) -> bool:
    """Tells whether the fast layers compute this layer's input again, or find it among what attention keeps."""
    if not run.kernels:
        return False
    if layer is getattr(parent, "o_proj", None):
        return not run.padded
    is_down = layer is getattr(parent, "down_proj", None)
    return type(layer) is nn.Linear and (_is_fused(parent, run) if is_down else linear.mkl_is_slow())


def _is_fused(mlp: nn.Module, run: Pass) -> bool:
    return run.kernels and isinstance(recognise(mlp), Gated)


def _attention_bytes(layer: nn.Module, config: Any, width: int, run: Pass) -> int:
    """Attention keeps its queries, keys, values and output, and without a fused kernel its scores."""
    heads, queries, keys = attention_widths(config, width)
    size, on_cuda = run.dtype.itemsize, run.device == "cuda"
    rates = (getattr(layer, name, 0) for name in ("attention_dropout", "attn_dropout", "dropout"))
    drops = run.dropout and any(getattr(rate, "p", rate) for rate in rates)
    capped = bool(getattr(config, "attn_logit_softcapping", None))
    # For each key: the softmax, what is multiplied with the values, and any mask of dropout or cap.
    score = (3 if drops or capped else 2) * 4 * heads
    if run.padded:
        eager = config._attn_implementation == "eager" or (drops and not on_cuda)
        return 4 * queries * size + (score * run.length if eager else 0)
    if on_cuda and not drops:  # FlexAttention, on a row that is padded to as much as twice its length
        return 2 * 2 * (queries + keys) * size
    window = getattr(layer, "sliding_window", getattr(config, "sliding_window", None)) or run.length
    if run.kernels and window >= run.length and not (drops or capped):
        return 2 * (queries + keys) * size
    copies = min(MOST_GATHERED, (run.length / MIN_BLOCK + 2) / 2)
    gathered = copies * (keys if run.device == "cpu" and not capped else queries)
    seen = min(run.length, 0.6 * run.length + MIN_BLOCK / 2) if capped or (drops and not on_cuda) else 0
    return int(2 * (queries + gathered) * size + score * seen)


def _mlp_bytes(block: nn.Module, config: Any, width: int, run: Pass) -> int:
    """A gated MLP keeps both projections and the activation. The input of its last layer is counted elsewhere."""
    size, total = run.dtype.itemsize, 0
    for mlp in filter(has_projections, _used_modules(block, config).values()):
        inner = (features(mlp.get_submodule("down_proj")) or (0, 0))[0]
        total += inner * size * (2 if _is_fused(mlp, run) else 3)
    if experts := expert_weights(block):
        inner = sum(weight[0].numel() for weight in experts) // (3 * width)
        inputs = inner + width if has_adapted_experts(block) or experts[0].requires_grad else 0
        # Autocast leaves their grouped product alone, so it runs in the type of the weights.
        each = (3 * inner + 2 * width + inputs) * experts[0].dtype.itemsize
        total += (getattr(config, "num_experts_per_tok", None) or 1) * each + width * size
    if total or not attention_layers(block):
        return total
    names = [f"{name} {type(module).__name__}" for name, module in block.named_modules()]
    if any(name.endswith(("NewGELUActivation", "BloomGelu")) for name in names):  # a formula of several steps
        return inner_width(config, width) * 4 * 4
    gated = any(part in name for name in names for part in ("gate_up_proj", "wi_1", "w3"))
    return inner_width(config, width) * size * (3 if gated else 1)
