"""Tiny random models of many families, and a byte-level tokenizer for them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

PAD, BOS, EOS, START = 0, 1, 2, 3
VOCABULARY = 264
CHATML = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "initializer_range": 0.15}
_CLASSIC = _SIZES | {"initializer_range": 0.15}
_GEMMA4 = _LLAMA | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
}
# Name: model type and config. Windows and caps are small enough to act on short rows.
TREE = {
    "llama": ("llama", _LLAMA),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 16, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", _CLASSIC),
    "gemma2": (
        "gemma2",
        _LLAMA | {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "mistral-sliding": ("mistral", _LLAMA | {"sliding_window": 6}),
    "phi": ("phi", _LLAMA),
    "cohere": ("cohere", _LLAMA | {"logit_scale": 0.5}),
    "granite": ("granite", _LLAMA | {"logits_scaling": 3.0}),
    "gpt-neox": ("gpt_neox", _CLASSIC | {"intermediate_size": 48}),
    "opt": ("opt", _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.15}),
    "qwen3-moe": ("qwen3_moe", _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "falcon-rotary": ("falcon", _CLASSIC),
    "gemma4": ("gemma4_text", _GEMMA4),
    "lfm2-hybrid": ("lfm2", _LLAMA | {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "phimoe": ("phimoe", _LLAMA | {"num_local_experts": 2, "sliding_window": 20}),
}
PADDED = {
    "falcon-alibi": ("falcon", _CLASSIC | {"alibi": True, "multi_query": False, "parallel_attn": False}),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.15}),
    "roberta-decoder": ("roberta", _CLASSIC | {"is_decoder": True, "intermediate_size": 48}),
    "t5": (
        "t5",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": PAD},
    ),
}
FAMILIES = TREE | PADDED
_GPT_OSS = _LLAMA | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}
_DELTA = _LLAMA | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MAMBA2 = _LLAMA | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16}
_LLAMA4 = {"head_dim": 8, "num_local_experts": 4, "intermediate_size_mlp": 48, "no_rope_layers": [1, 0]}
_GEMMA3N = {name: value for name, value in _GEMMA4.items() if name != "global_head_dim"} | {"laurel_rank": 4}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
_GROUPS = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
# Families on the tree with recurrent layers, or with attention of another kind. Fewer tests run on these.
RECENT = {
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}),
    "granite-hybrid": (
        "granitemoehybrid",
        _MAMBA2
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "num_local_experts": 4,
            "shared_intermediate_size": 16,
        },
    ),
    "nemotron-h": (
        "nemotron_h",
        {name: value for name, value in _LLAMA.items() if name != "num_hidden_layers"}
        | _NEMOTRON
        | {"head_dim": 8, "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention"]},
    ),
    "falcon-h1": ("falcon_h1", _MAMBA2 | {"mamba_d_ssm": 64}),
    "jamba": (
        "jamba",
        _LLAMA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    ),
    "gpt-oss": ("gpt_oss", _GPT_OSS),
    "llama4": ("llama4_text", _LLAMA | _LLAMA4 | {"attention_chunk_size": 7, "floor_scale": 5, "attn_scale": 0.5}),
    "gemma3n": ("gemma3n_text", _GEMMA3N | {"activation_sparsity_pattern": [0.0] * 4}),
    "deepseek-v3": ("deepseek_v3", _LLAMA | _EXPERTS | _LATENT | _GROUPS),
}

_MROPE = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]}}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_IMAGE = {"image_size": 16, "patch_size": 4}
# Language models inside a model that also reads images. Name: the text config, and the vision config.
MULTIMODAL = {
    "qwen3_5": (_LLAMA | _MROPE | _HYBRID, _QWEN_VISION | {"num_position_embeddings": 16}),
    "qwen3_vl": (_LLAMA | _MROPE, _QWEN_VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}),
    "mistral3": (_LLAMA | {"model_type": "mistral", "head_dim": 8}, _VISION | _IMAGE | {"head_dim": 8}),
    "gemma3": (_LLAMA | {"head_dim": 8, "sliding_window": 5}, _VISION | _IMAGE),
    "gemma4-vision": (_GEMMA4, _VISION | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 16}),
}


def model(family="llama", seed=0, **overrides):
    ids = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    torch.manual_seed(seed)
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        parts = {"text_config": ids | text | overrides, "vision_config": dict(vision)}
        extra = {"mm_tokens_per_image": 4} if family == "gemma3" else {}
        config = AutoConfig.for_model(family.removesuffix("-vision"), **parts, **extra)
        return AutoModelForImageTextToText.from_config(config).eval()
    kind, sizes = (FAMILIES | RECENT)[family]
    config = AutoConfig.for_model(kind, **ids | sizes | overrides)
    loader = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    # Of the stock attentions, only the eager one applies a soft cap.
    return loader.from_config(config, **({"attn_implementation": "eager"} if kind == "gemma2" else {})).eval()


def tokenizer(*, bos=False, template=CHATML, **special):
    """One token a byte, but for "su" and "sun". With `bos`, it starts plain text as Llama's does."""
    names = ["<pad>", "<s>", "<|end|>", "<|start|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "su", "sun"]
    core = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, [("s", "u"), ("su", "n")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|end|>"} | special
    return PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, extra_special_tokens=["<|start|>"], **special
    )
