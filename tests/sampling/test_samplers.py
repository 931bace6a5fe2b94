import numpy as np
import pytest
import torch

from tests import naive, tiny
from trunkline.model.probe import build_policy
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.padded import PaddedSampler
from trunkline.sampling.sampler import Request
from trunkline.sampling.tree_sampler import TreeSampler
from trunkline.types import SamplingSpec

STEM = tuple(range(40, 60))
PROMPTS = [(*STEM, 7, 8), (9,), (*STEM, 7, 9, 10, 11), STEM, STEM, (*STEM[:4], 5)]
REQUESTS = [Request(prompt, 3, (at,)) for at, prompt in enumerate(PROMPTS)]
RAGGED = SamplingSpec(90, temperature=0.8, stop_ids=(2, 30, 31, 32, 33, 34))
decode = tiny.tokenizer().decode


def sample(sampler, spec=RAGGED, requests=REQUESTS):
    return [one for group in sampler.sample(requests, spec) for one in group]


def tokens(samples):
    return [one.target_ids for one in samples]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_log_probs_are_the_stock_models(family):
    model = tiny.model(family)
    sampler = build_sampler(build_policy(model), decode, tiny.PAD if family == "t5" else None)
    assert isinstance(sampler, TreeSampler) == (family in tiny.TREE)
    for one in sample(sampler):
        assert np.allclose(one.sampler_logprobs, naive.logprobs(model, one, 0.8).detach(), atol=1e-4)
        assert (one.finish_reason == "stop") == (one.ids[-1] in RAGGED.stop_ids)
        assert not set(one.target_ids[:-1]) & set(RAGGED.stop_ids)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(("rows", "cache", "budget"), [(1, 10**6, 1), (2, 10**6, 999), (7, 10**6, 6), (99, 700, 999)])
@pytest.mark.slow
def test_scheduling_changes_no_token(family, rows, cache, budget):
    policy = build_policy(tiny.model(family))
    expected = sample(PaddedSampler(policy, decode, 99, 10**6))
    policy.budget = budget
    assert tokens(sample(TreeSampler(policy, decode, rows, cache))) == tokens(expected)
    assert len({tuple(ids) for ids in tokens(expected)}) == len(expected)


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_decoding_equals_generate(penalty):
    model = tiny.model()
    spec = SamplingSpec(30, temperature=0, repetition_penalty=penalty, stop_ids=(tiny.EOS,))
    for prompt, ours in zip(PROMPTS, sample(build_sampler(build_policy(model), decode), spec)[::3], strict=True):
        stock = model.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False, repetition_penalty=penalty)
        assert ours.ids.tolist() == stock[0].tolist()


def test_a_stop_string_ends_a_completion_across_tokens():
    sampler = build_sampler(build_policy(tiny.model()), decode)
    script = tiny.tokenizer()("ab END é end")["input_ids"]
    for stops, expected in [(("END", "zz"), "ab END"), ((" é",), "ab END é")]:
        forced = iter(script)

        def hook(_, logits, forced=forced):
            return logits.index_fill(1, torch.tensor([next(forced)]), 1e4)

        [[one]] = sampler.sample([Request((9,), 1, (0,))], SamplingSpec(20, stop_strings=stops), hook=hook)
        assert (decode(one.target_ids), one.finish_reason) == (expected, "stop")


@pytest.mark.parametrize("family", ["llama", "falcon-alibi"])
def test_the_checkpoints_generation_defaults_are_not_inherited(family):
    model = tiny.model(family)
    expected = tokens(sample(build_sampler(build_policy(model), decode)))
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=3.0, no_repeat_ngram_size=1)
    assert tokens(sample(build_sampler(build_policy(model), decode))) == expected


@pytest.mark.parametrize("family", ["llama", "lfm2-hybrid", "t5"])
def test_gradient_checkpointing_never_slows_sampling(family):
    model, fed = tiny.model(family).train(), []
    sampler = build_sampler(build_policy(model), decode, tiny.PAD if family == "t5" else None)
    model.get_decoder().get_input_embeddings().register_forward_pre_hook(lambda _, x: fed.append(x[0].numel()))
    plain = tokens(sample(sampler)), list(fed)
    fed.clear()
    model.activation_checkpointing_enable()
    assert (tokens(sample(sampler)), fed) == plain
    assert max(fed[1:]) <= 3 * len(PROMPTS)  # one token a row: the cache is in use

    with pytest.raises(ZeroDivisionError):
        sampler.sample(REQUESTS, RAGGED, hook=lambda *_: 1 / 0)
    assert model.is_activation_checkpointing and all(module.training for module in model.modules())
