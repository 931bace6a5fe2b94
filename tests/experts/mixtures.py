"""Tiny mixtures of experts with each kind of router, and the stock model's losses on their rows."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests import naive, tiny
from trunkline import Engine, Sample

COMMON = {
    "vocab_size": tiny.VOCABULARY,
    "pad_token_id": tiny.PAD,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
}
LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
QWEN = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 4, "topk_group": 2}
DEEPSEEK = LATENT | GROUPED | {"v_head_dim": 8, "first_k_dense_replace": 1, "num_hidden_layers": 3}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
CONFIGS = {
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen3_5_moe_text": QWEN
    | DELTA
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "shared_expert_intermediate_size": 16},
    "granitemoehybrid": LOCAL | MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "gpt_oss": LOCAL | {"head_dim": 8, "sliding_window": 5},
    "llama4_text": LOCAL | {"head_dim": 8, "intermediate_size_mlp": 16, "attention_chunk_size": 8},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "phimoe": LOCAL | {"sliding_window": 20},
}
NAMED = ("qwen3_5_moe_text", "granitemoehybrid", "gpt_oss", "llama4_text", "deepseek_v3")


def model(family="qwen3_moe", **overrides):
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | CONFIGS[family] | overrides))
    for name, bias in built.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.normal_(std=0.1)
    return built.eval()


def engine(of, **options):
    defaults = {"use_cpu": True, "optim": "sgd", "max_grad_norm": 0, "processing_class": tiny.tokenizer()}
    return Engine(of, **defaults | options)


def rows():
    """Six rows of several lengths, which share a stem, and in threes a prompt."""
    random = np.random.default_rng(0)
    stem = random.integers(4, 260, 6)
    prompts = [[*stem, *random.integers(4, 260, size)] for size in (2, 4)]
    return [Sample.of(prompt, random.integers(4, 260, size)) for prompt in prompts for size in (1, 4, 7)]


def stock_balancing(of, sequences):
    """The stock model's own loss on one padded batch. If it has none, Mixtral's on its router logits, as in TRL."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(list(one)) for one in sequences], batch_first=True)
    mask = (torch.arange(ids.shape[1]) < torch.tensor([len(one) for one in sequences])[:, None]).long()
    output = of(input_ids=ids, attention_mask=mask, output_router_logits=True, use_cache=False)
    if getattr(output, "aux_loss", None) is not None:
        return output.aux_loss
    logits = output.router_logits
    return load_balancing_loss_func(logits, logits[0].shape[1], of.config.num_experts_per_tok, mask)


def stock_gradient(of, samples, coefficient, balancing_only=()):
    """Returns the gradient of `likelihood` over 10 with the balancing loss, that total, and the balancing loss."""
    of.zero_grad()
    balancing = (
        stock_balancing(of, [one.ids for one in (*samples, *balancing_only)]) if coefficient else torch.zeros(())
    )
    total = sum(-naive.logprobs(of, one).sum() for one in samples) / 10 + coefficient * balancing
    total.backward()
    gradient = naive.gradient(of)
    of.zero_grad()
    return gradient, total.item(), balancing.item()


def likelihood(batch):
    return -batch.logprobs.sum()
