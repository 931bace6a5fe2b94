"""The `hybrid` workload, whose model is built and not downloaded."""

from dataclasses import replace

import pytest
import torch

from benchmarks.common import LIBRARIES
from benchmarks.gpu import text
from benchmarks.workloads import WORKLOADS, Settings, measure, random_model
from tests import tiny

HYBRID = WORKLOADS["hybrid"]


def test_the_hybrid_has_three_gated_delta_nets_to_each_attention_layer():
    with torch.device("meta"):
        model = random_model(HYBRID.random_model, tiny.tokenizer())
    assert [hasattr(layer, "linear_attn") for layer in model.model.layers] == [True, True, True, False] * 4
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


@pytest.mark.slow
def test_both_libraries_do_the_same_work_on_a_small_hybrid(tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 2}
    sizes |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4}
    sizes |= {"linear_value_head_dim": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    monkeypatch.setitem(WORKLOADS, "hybrid", replace(HYBRID, random_model=HYBRID.random_model | sizes))
    text.tokenizer(text.SMALLEST_VOCABULARY).save_pretrained(tmp_path)
    ours, theirs = (measure(library, "hybrid", Settings(str(tmp_path), 1, 8), text.rows()) for library in LIBRARIES)
    assert ours.weights == theirs.weights == ours.trained_weights == theirs.trained_weights
    for result in (ours, theirs):
        assert result.logged["completions/max_length"] == 64
        assert result.tokens - 16 * result.logged["completions/mean_length"] == 8 * (327 + 283)
        assert result.logged["frac_reward_zero_std"] == 0 and result.logged["grad_norm"] > 0
