"""Builds a tiny random model of each causal-LM family in the installed transformers.

A config is shrunk by rules on the names of its fields, and `OVERRIDES` holds what the rules cannot know. Whatever makes
a family special stays active on rows of about 30 tokens: each kind of layer appears, and windows, chunks and the top-k
of sparse attention are shorter than a row.
"""

import copy
import dataclasses
import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import tiny
from tests.families.overrides import OVERRIDES, TRAIN_MODE, Window

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAX_WEIGHTS = 3_000_000
WIDTH, HEADS, HEAD, WINDOW = 32, 4, 8, 8

# The first pattern that matches the whole name of a field gives its size. Only positive integers are replaced.
SIZES = {
    r"(decoder_|unpadded_|output_)?vocab_size(_per_layer_input)?": tiny.VOCABULARY,
    r"(out_|backbone_)?hidden_size|d_model|n_embd|emb_dim|word_embed_proj_dim|adapter_out_dim": WIDTH,
    r"(input_|output_)?embedding_size|\w+_embed_dim|router_hidden_size|prompt_mid_dim|moe_latent_size": 16,
    r"\w*(moe|expert|shared)\w*_(intermediate|hidden)_size": 16,
    r"\w*intermediate_size\w*|\w*ffn_dim|ffn_hidden_size|d_inner|n_inner|dff|dim_ff|feed_forward_size|mlp_dim": 48,
    r"(num_)?(hidden_|encoder_|decoder_)?layers|n_layers?|num_blocks|depth|num_layers_per_stack": 2,
    r"n_(input|output|recurrent)_layers": 1,
    # An indexer's score is 0 where no head is positive. With many heads that is rare, so its top-k has no ties.
    r"index_n_heads": 16,
    r"\w*(key_value|kv)_(n_)?heads|linear_num_key_heads|num_query_groups": 2,
    r"\w*attention_heads|n_heads?|num_heads|linear_num_(value_)?heads": HEADS,
    r"mamba_(n|num)_heads": 8,
    r"index\w*_head_dim|linear_key_head_dim": 2 * HEAD,
    r"\w*head_(dim|size)|d_head|dim_head|kv_channels|query_pre_attn_scalar": HEAD,
    r"\w*_rank|\w*_lowrank|hidden_size_per_layer_input|mamba_d_state|(ssm_)?state_size": 8,
    r"rotary_dim|d_rel|prompt_length|o_groups": 4,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts|zero_expert_num|n_group|num_expert_group|n_groups": 2,
    r"topk_group": 1,
    r"sliding_window(_size)?|\w*window_(size|len)|local_attention|\w*chunk_(size|length)|block_size": Window(),
    r"index_topk|indexer_budget|floor_scale|log_scaling_n_floor|rel_extent": Window(),
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|max_(source|target)_positions": 128,
    r"image_size": 16,
    r"patch_size": 4,
}
# These are set in every config that has the field, even where its default is None.
SETTINGS = {
    "pad_token_id": tiny.PAD,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
    "decoder_start_token_id": tiny.BOS,
    "is_decoder": True,
    "sliding_window": Window(),
    "use_sliding_window": True,
    "max_window_layers": 1,
    "num_key_value_heads": 2,
    "head_dim": HEAD,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "logit_scale": 0.5,
}


class NotBuilt(Exception):
    """The family has no tiny model that the stock code can train on the CPU."""


def config(model_type, window=WINDOW):
    """Returns the family's tiny config, with windows, chunks and top-k of `window` tokens."""
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**_arguments(config_class, OVERRIDES.get(model_type, {}), window))


def model(model_type, seed=0, window=WINDOW):
    """Returns the family's tiny model with dropout off, or raises `NotBuilt` with the reason."""
    try:
        small = config(model_type, window)
        with torch.device("meta"):
            weights = _from_config(small).num_parameters()
        if weights > MAX_WEIGHTS:
            raise ValueError(f"it still has {weights:,} weights")
        torch.manual_seed(seed)
        built = _from_config(small).train(model_type in TRAIN_MODE)
        _randomise(built)
        _check(copy.deepcopy(built))  # some models keep state from their last forward
    except Exception as error:
        raise NotBuilt(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}") from error
    return built


def _from_config(small):
    # Of the stock attentions, only the eager one applies a soft cap.
    capped = getattr(getattr(small, "text_config", small), "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager"} if capped else {}
    return AutoModelForCausalLM.from_config(copy.deepcopy(small), dtype=torch.float32, **options)


def _arguments(config_class, overrides, window, default=None):
    """Returns the arguments of a tiny config. An override of `...` leaves a field at its default."""
    if default is None:
        default = _default(config_class)
    values = vars(default) if default is not None else {}
    arguments, overrides = {}, dict(overrides)
    for field in dataclasses.fields(config_class):
        name, value = field.name, values.get(field.name, field.default)
        if isinstance(value, PreTrainedConfig) and isinstance(overrides.get(name, {}), dict):
            arguments[name] = type(value)(**_arguments(type(value), overrides.pop(name, {}), window, value))
        elif name in SETTINGS:
            arguments[name] = SETTINGS[name]
        elif type(field.default) is int and field.default > 0 and (size := _size(name)):
            arguments[name] = size
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= tiny.VOCABULARY:
            arguments[name] = tiny.VOCABULARY - 1
    if "kv_lora_rank" in arguments:  # latent attention has a key for each head
        arguments["num_key_value_heads"] = HEADS
    arguments |= _layers(config_class, default)
    arguments |= overrides
    arguments |= {name: window // value.tokens for name, value in arguments.items() if isinstance(value, Window)}
    return {name: copy.deepcopy(value) for name, value in arguments.items() if value is not ...}


def _default(config_class):
    try:
        return config_class()
    except Exception:  # a few configs have no valid default, and are built from their overrides
        return None


def _size(name):
    return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)


def _layers(config_class, default):
    """Returns a depth and the lists with an entry for each layer, so that each kind of layer appears."""
    depth = vars(default).get("num_hidden_layers") if default is not None else None
    names = [field.name for field in dataclasses.fields(config_class)]
    lists = {
        name: getattr(default, name, None) for name in names if re.search(r"types?$|no_rope|theta|pattern|_list", name)
    }
    lists = {name: value for name, value in lists.items() if isinstance(value, list | tuple) and len(value) == depth}
    first = {}
    for at, kind in enumerate(zip(*lists.values(), strict=True)):
        first.setdefault(kind, at)
    kept = list(first.values()) * (2 if len(first) == 1 else 1)
    chosen = {name: [value[at] for at in kept] for name, value in lists.items()}
    if kept:
        chosen["num_hidden_layers"] = len(kept)
    for name in ("first_k_dense_replace", "num_dense_layers"):
        if name in names and getattr(default, name, 0):
            chosen[name] = 1
    return chosen


@torch.no_grad()
def _randomise(built):
    """Makes every weight matter. Stock initialisation leaves many at or near zero, which would hide a mistake."""
    for weight in built.parameters():
        if weight.ndim > 1 and weight.numel() > weight.shape[-1]:
            weight.normal_(0, 0.4 if weight.ndim == 3 and weight.shape[1] == 1 else 0.15)
        else:
            weight.add_(torch.randn_like(weight) * 0.2)


def _check(built):
    ids = torch.randint(4, 260, (1, 30))
    logits = built(input_ids=ids, use_cache=False).logits
    logits[0].log_softmax(-1)[:, 5].sum().backward()
    gradients = [weight.grad for weight in built.parameters() if weight.grad is not None]
    if not all(values.isfinite().all() for values in (logits, *gradients)):
        raise ValueError("its logits or gradients are not finite")
