import numpy as np
import pytest
import torch
from transformers import AutoModel, BertConfig, BertLMHeadModel

from tests import naive, tiny
from trunkline import TrunklineError
from trunkline.model import head
from trunkline.model.probe import build_policy
from trunkline.types import Sample


def forest(length=60):
    """Shared trunks, a duplicate, a prefix of another, and targets with gaps between them."""
    ids = np.random.default_rng(0).integers(4, tiny.VOCABULARY, 4 * length)
    gaps = (np.arange(length) % 7 > 3).astype(np.float32)
    return [
        Sample.of(ids[:length], ids[length : 2 * length]),
        Sample.of(ids[:length], ids[2 * length : 3 * length]),
        Sample.of(ids[:length], ids[2 * length : 3 * length]),
        Sample.of(ids[:5], ids[5:20]),
        Sample(ids[3 * length :], gaps),
    ]


def check_gradient(model, samples, temperature=0.8):
    policy = build_policy(model)
    for batch in policy.batches(samples):
        with policy.running(batch):
            scores = policy(batch, temperature)
            (scores.logprobs.square().sum() + scores.entropy.sum()).backward()
    ours = naive.gradient(model)
    model.zero_grad()
    for sample in samples:
        entropy = torch.distributions.Categorical(logits=naive.logits(model, sample) / temperature).entropy()
        (naive.logprobs(model, sample, temperature).square().sum() + entropy.sum()).backward()
    assert naive.relative_error(ours, naive.gradient(model)) < 1e-4
    return policy


@pytest.mark.parametrize("family", tiny.TREE)
def test_long_rows_in_small_chunks_have_the_stock_gradient(family, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 37 * tiny.VOCABULARY)
    policy = check_gradient(tiny.model(family), forest(200))
    assert policy.fallback is None and policy.head.layer is not None


def test_the_head_sees_only_targets_and_never_all_at_once(monkeypatch):
    policy, rows, product = build_policy(tiny.model()), [], head.product
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 16 * tiny.VOCABULARY)
    monkeypatch.setattr(head, "product", lambda x, *rest: rows.append(len(x)) or product(x, *rest))
    policy.score(forest()[:3])
    assert max(rows) == 16 and sum(rows) == 2 * 60 - 1  # the branches' first targets share a state


@pytest.mark.parametrize("family", ["llama", "lfm2-hybrid", "mamba"])
def test_a_row_scores_the_same_alone_and_among_others(family):
    policy, samples = build_policy(tiny.model(family)), forest(25)
    for sample, scored in zip(samples, policy.score(samples), strict=True):
        assert np.allclose(scored.logprobs, policy.score([sample])[0].logprobs, atol=1e-4)


def test_state_that_bypasses_attention_is_caught_by_the_probe():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, output: output + 0.1 * output.cumsum(1))
    assert "differ from the stock forward" in check_gradient(model, forest(20)).fallback


def test_logits_changed_in_an_unknown_way_are_taken_from_the_model():
    model = tiny.model()
    model.register_forward_hook(lambda _, x, output: setattr(output, "logits", output.logits.sin()))
    assert check_gradient(model, forest(20)).head.layer is None


def test_the_model_is_as_it_was_between_calls():
    model = tiny.model().train()
    build_policy(model).score(forest(20))
    assert model.config._attn_implementation == "sdpa" and all(module.training for module in model.modules())


def test_models_that_do_not_predict_the_next_token_are_refused():
    with pytest.raises(TrunklineError, match="with its head"):
        build_policy(AutoModel.from_config(tiny.model().config))
    config = BertConfig(
        vocab_size=99, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5
    )
    with pytest.raises(TrunklineError, match="is_decoder"):
        build_policy(BertLMHeadModel(config))
