"""Builds random models in the shapes of real ones, and saves them in bf16 like the real ones."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.common import DEVICE
from benchmarks.gpu import text


@dataclass(frozen=True)
class Shape:
    like: str  # the real model
    weights: int  # the number of weights in the real model
    model_type: str
    sizes: dict[str, Any]
    small: dict[str, Any]  # what --small changes, in addition to _SMALL
    token_bytes: float  # what the stock model keeps per token for the backward pass, under autocast


_COMMON = {"hidden_size": 1024, "tie_word_embeddings": True, "max_position_embeddings": 32768}
_SMALL = {
    "vocab_size": text.SMALLEST_VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
SHAPES = {
    "dense": Shape(
        "Qwen3-0.6B",
        596_049_920,
        "qwen3",
        {
            "vocab_size": 151936,
            "num_hidden_layers": 28,
            "intermediate_size": 3072,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
        },
        {"head_dim": 16},
        2.7e6,
    ),
    "hybrid": Shape(
        "Qwen3.5-0.8B without its vision tower",
        752_393_024,
        "qwen3_5_text",
        {
            "vocab_size": 248320,
            "num_hidden_layers": 24,
            "intermediate_size": 3584,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
        },
        {
            "head_dim": 16,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 1,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
        },
        5.2e6,
    ),
    "moe": Shape(
        "Granite 3.1 1B-A400M",
        1_334_628_352,
        "granitemoe",
        {
            "vocab_size": 49155,
            "num_hidden_layers": 24,
            "intermediate_size": 512,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_local_experts": 32,
            "num_experts_per_tok": 8,
            "attention_multiplier": 1 / 64,
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "logits_scaling": 6.0,
        },
        {"num_local_experts": 4, "num_experts_per_tok": 2},
        2.1e6,
    ),
}


def random_model(shape: Shape, small: bool, device: torch.device) -> Any:
    ids = {"pad_token_id": text.SPECIAL.index(text.PAD), "eos_token_id": text.SPECIAL.index(text.END)}
    sizes = _COMMON | shape.sizes | (_SMALL | shape.small if small else {})
    config = AutoConfig.for_model(shape.model_type, bos_token_id=None, **ids, **sizes)
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def save_model(shape: Shape, small: bool, folder: Path) -> int:
    """Saves a random model, and returns its number of weights. They are initialised on the GPU, which is fast."""
    model = random_model(shape, small, DEVICE)
    model.save_pretrained(folder)
    text.tokenizer(model.config.vocab_size).save_pretrained(folder)
    return model.num_parameters()
