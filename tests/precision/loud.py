"""A tiny model whose scores, activations and logits are as large as those of real ones."""

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from tests import tiny
from tests.saved.trips import publish


@torch.no_grad()
def model(seed=0, spike=3000.0):
    """Qwen2's biases put attention scores near 60. At the start of a text or turn, one activation is about `spike`."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    ids = {"vocab_size": tiny.VOCABULARY, "pad_token_id": tiny.PAD, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    made = AutoModelForCausalLM.from_config(Qwen2Config(num_hidden_layers=2, initializer_range=0.1, **sizes, **ids))
    for layer in made.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.view(-1, 2, 8)[:, :, -1] = 11.0  # the slowest rotary pair: 2 × 11² / √16 is 60
            projection.weight.view(-1, 2, 8, 64)[:, :, -1] *= 0.1
    made.model.embed_tokens.weight[:, 0], made.model.layers[0].self_attn.o_proj.weight[0] = 0, 0
    made.model.embed_tokens.weight[[tiny.BOS, tiny.START], 0] = 4.0
    first = made.model.layers[0].mlp
    first.gate_proj.weight[0], first.up_proj.weight[0] = 0, 0
    first.gate_proj.weight[0, 0], first.up_proj.weight[0, 0] = 1.0, 1.0
    first.down_proj.weight[0, 0] = spike / 25
    made.lm_head.weight *= 5
    return made.to(torch.bfloat16).eval()


def published(folder="base", **options):
    return publish(None, folder, model(**options))
