"""What the general rules of `build` cannot know about a family's config.

A dict under the name of a sub-config changes that sub-config, and `...` leaves a field at its default.
"""

from dataclasses import dataclass

FULL, SLIDING, LINEAR, INDEXED = "full_attention", "sliding_attention", "linear_attention", "indexed_attention"


@dataclass(frozen=True)
class Window:
    """Stands for the length of the tiny model's windows, in units of `tokens` tokens."""

    tokens: int = 1


def layers(*kinds, field="layer_types"):
    return {"num_hidden_layers": len(kinds), field: list(kinds)}


_SHARED_KV = layers(SLIDING, FULL, SLIDING, FULL) | {"num_kv_shared_layers": 2}
_GEMMA3N = _SHARED_KV | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
_UNIFIED = _SHARED_KV | {"global_head_dim": 16}
_GEMMA4 = _UNIFIED | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_ASSISTANT = {"model_type": "gemma4_text", "hidden_size": 32, "intermediate_size": 48, "vocab_size": 264}
_ASSISTANT |= layers(SLIDING, FULL) | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_DOTS3 = {"head_dim": 16, "swa_head_dim": 16, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
_DOTS3 |= dict.fromkeys(["swa_q_lora_rank", "swa_kv_lora_rank", "swa_qk_nope_head_dim", "swa_v_head_dim"], 8)
_QWEN4 = {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": Window()}
_QWEN4 |= {"indexer_compress_ratio": 2}
_NGRAMS = _QWEN4 | {"ple_layer_ids": [1], "ngram_vocab_size_base": 200, "heads_per_ngram": 2, "split_ngram_parts": 2}
_INKLING2 = {"n_layers_per_attn_res_block": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_BLT_LOCAL = {"hidden_size_global": 64, "intermediate_size": 48}
_ZAMBA = layers(LINEAR, "hybrid", "hybrid", field="layers_block_type")

OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {
        "encoder_hash_byte_group_vocab": 50,
        "encoder_config": _BLT_LOCAL,
        "decoder_config": _BLT_LOCAL,
        "global_config": {"hidden_size": 64},
    },
    "cohere_compass_text": layers(SLIDING, FULL)
    | {"rope_parameters": {SLIDING: _ROPE | {"mrope_section": [2, 1, 1]}, FULL: None}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "index_topk": Window(4),
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    # Its top-k scores tie for repeated tokens, and the stock model then disagrees with itself between row lengths.
    "doge": {"keep_window_size": ...},
    "dory": layers(SLIDING, FULL, SLIDING) | {"initializer_range": 1.0},  # its learned scales are divided by this
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "text_config": _DOTS3,
        "vision_config": {"pyramid_num_routed": [-1, 4], "mlp_layer_types": ..., "adapter_in_dim": 32},
        "audio_config": {"adapter_input_size": 32},
    },
    "dots3_note_text": _DOTS3,
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n": {"text_config": _GEMMA3N},
    "gemma3n_text": _GEMMA3N,
    "gemma4": {"text_config": _UNIFIED},
    "gemma4_assistant": {"text_config": _ASSISTANT},
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {"text_config": _UNIFIED},
    "gemma4_unified_text": _UNIFIED | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "got_ocr2": {"vision_config": {"output_channels": 8, "global_attn_indexes": [1]}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": layers(LINEAR, FULL),
    "hrm_text": {"num_layers_per_stack": ..., "num_hidden_layers": 1, "L_cycles": 2},
    "inkling2_loop_text": _INKLING2
    | layers("hybrid_sliding", "hybrid", "hybrid_sliding")
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "loop_num_passes": 2},
    "inkling2_text": _INKLING2,
    "inkling_text": {"log_scaling_n_floor": Window(), "logits_mup_width_multiplier": 1.0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": layers(SLIDING, INDEXED, INDEXED)
    | {"head_dim": 16, "index_num_heads": 2, "index_compression": 2, "index_pool_size": Window()}
    | {"index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "laguna": layers(FULL, SLIDING),
    "lfm2": layers("conv", FULL) | {"block_multiple_of": 8},
    "lfm2_moe": layers("conv", FULL),
    "mamba2": {"num_heads": 8},
    "mellum": layers(SLIDING, FULL),
    "minicpm3": {"scale_emb": 1, "dim_model_base": 16},  # the defaults magnify rounding errors at this width
    "minimax_m3_vl_text": layers(FULL, INDEXED)
    | {
        "mlp_layer_types": ["dense", "sparse"],
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": Window(4),
    },
    "phi4_multimodal": {"audio_config": {"nemo_conv_channels": 8, "ext_pw_out_channel": 32}},
    "phimoe": {"router_jitter_noise": 0.4},  # in eval mode it is only a threshold, and a low one leaves no gradient
    "qwen4": {"text_config": _QWEN4},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _NGRAMS,
    "qwen4_moe": {"text_config": _QWEN4},
    "qwen4_moe_text": _NGRAMS,
    "qwen4_text": _QWEN4,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    # It trains only on whole chunks, or on rows shorter than one chunk.
    "reformer": {"attn_layers": ["local", "local"], "axial_pos_embds": False, "local_attn_chunk_length": 128}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},
    "roc_bert": {"shape_vocab_size": 16, "pronunciation_vocab_size": 16},
    "smollm3": layers(FULL, SLIDING),
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": layers("hybrid", "hybrid_sliding") | {"num_experts_per_tok": 1},
}
# The stock backward pass of these families refuses to run in eval mode.
TRAIN_MODE = {"reformer"}

_DRAFTS = "it drafts tokens from another model's keys and values, and does not run alone"
_AUDIO = "it predicts audio codes, and `AutoModelForCausalLM` cannot build it"
# The manual's words for why a family cannot be built. The sweep still tries, and uses them only if that fails.
WHY_NOT_BUILT = {
    "gemma3n": "its vision tower needs timm; `gemma3n_text` is its language model",
    "gemma4_assistant": _DRAFTS,
    "gemma4_unified_assistant": _DRAFTS,
    "musicgen": _AUDIO,
    "musicgen_melody": _AUDIO,
}
