"""Each path that only a GPU takes, beside the plain one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import naive, tiny
from tests.precision import loud
from tests.sampling.test_draw import check_top_p, spread_logits
from tests.sampling.test_half_precision import LAYERS, check_attention, gap
from tests.sampling.test_multi_step import assert_same
from tests.sampling.test_samplers import RAGGED, decode, sample
from trunkline.model.precision import has_bf16
from trunkline.model.probe import TOLERANCE, build_policy
from trunkline.sampling.choose import build_sampler
from trunkline.tree.attention import fp32_product
from trunkline.types import Sample, SamplingSpec

IDS = np.random.default_rng(0).integers(4, 200, (64, 100))
SAMPLES = [Sample.of(IDS[0, :20], ids) for ids in IDS]


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def half(request):
    if request.param == torch.bfloat16 and not has_bf16(torch.device("cuda")):
        pytest.skip("this GPU has no bfloat16")
    return request.param


def policy_of(family, dtype=torch.float32):
    return build_policy(tiny.model(family, head_dim=16).cuda(), dtype)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
def test_flex_attention_gives_the_plain_gradient(family, dtype, tolerance):
    policy, gradients = policy_of(family, dtype), []
    assert policy.flex
    for policy.flex in (True, False):
        policy.zero_grad()
        for batch in policy.batches(SAMPLES):
            with policy.running(batch):
                policy(batch).logprobs.sum().backward()
        gradients.append(naive.gradient(policy.model))
    assert naive.relative_error(*gradients) < tolerance


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_graphs_draw_the_tokens_of_single_steps(family):
    sampler = build_sampler(policy_of(family), decode)
    ours = sample(sampler)
    assert sampler.steps_per_sync and sampler.graphs.enabled
    sampler.steps_per_sync = 0
    assert_same(ours, sample(sampler))


def test_bf16_graphs_agree_with_the_trainer():
    policy = policy_of("llama", torch.bfloat16)
    sampler = build_sampler(policy, decode)
    samples = sample(sampler)
    gaps = [one.sampler_logprobs - s.logprobs for one, s in zip(samples, policy.score(samples, 0.8), strict=True)]
    assert sampler.graphs.enabled and np.abs(np.concatenate(gaps)).mean() < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("spec", LAYERS, ids=["plain", "window", "cap", "chunks", "sinks"])
def test_half_precision_attention_is_that_of_float64(half, spec):
    check_attention(half, spec, "cuda")


def test_fp32_scores_need_no_copy_of_the_keys(half):
    query, keys = (torch.randn(64, length, 128, device="cuda", dtype=half) for length in (4, 4096))
    fp32_product(query, keys.mT)  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert fp32_product(query, keys.mT).dtype == torch.float32
    assert torch.cuda.max_memory_allocated() - before < keys.nbytes / 4


@pytest.mark.parametrize("path", ["graphs", "steps", "padded", "eager"])
def test_large_scores_do_not_part_the_sampler_from_the_trainer(half, path):
    model = loud.model().float().cuda()
    model.set_attn_implementation("eager" if path == "eager" else "sdpa")
    policy = build_policy(model, half)
    policy.fallback = policy.sampling_fallback = "the test says so" if path in ("padded", "eager") else None
    sampler = build_sampler(policy, decode)
    if path == "graphs":
        assert sampler.steps_per_sync and sampler.graphs.enabled
    else:
        sampler.steps_per_sync = 0
    samples, policy.fallback = sample(sampler, SamplingSpec(24)), None
    assert gap(policy, samples) < 6


def test_graphs_serve_later_rollouts_on_the_new_weights(half, monkeypatch):
    sampler, captures = build_sampler(policy_of("llama", half), decode), []
    sample(sampler, spec := SamplingSpec(40))
    capture = sampler.graphs._capture
    monkeypatch.setattr(sampler.graphs, "_capture", lambda *given: captures.append(1) or capture(*given))
    for scaling in (None, 2.0):
        for weight in sampler.policy.parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.05)
        if scaling:
            sampler.policy.model.model.layers[0].self_attn.scaling = scaling
        torch.cuda.empty_cache()  # so that a graph could not go on reading memory that was freed
        assert_same(sample(sampler, spec), sample(build_sampler(sampler.policy, decode), spec))
        assert sampler.graphs.enabled and bool(captures) == bool(scaling)


def test_freeing_one_samplers_graphs_leaves_those_of_another_whole(half):
    other, sampler = (build_sampler(policy_of("llama", half), decode) for _ in range(2))
    expected = sample(sampler)
    assert other.keeper.release()
    torch.cuda.empty_cache()
    assert_same(sample(sampler), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocabulary", [300, 40_000])
def test_top_p_keeps_what_transformers_keeps(vocabulary, dtype):
    check_top_p(spread_logits(vocabulary, dtype).cuda(), SamplingSpec(5, top_p=0.8), blind=True)


def test_top_p_and_the_penalty_are_part_of_the_graph():
    sampler, spec = build_sampler(policy_of("llama"), decode), replace(RAGGED, top_p=0.9, repetition_penalty=1.3)
    ours = sample(sampler, spec)
    assert sampler.steps_per_sync and sampler.graphs.enabled
    sampler.steps_per_sync = 0
    assert_same(ours, sample(sampler, spec))


def test_a_forward_that_syncs_decodes_without_graphs():
    policy = policy_of("llama")
    expected = sample(build_sampler(policy, decode))
    policy.model.model.norm.register_forward_hook(lambda _, x, output: output + 0 * float(output.sum()))
    sampler = build_sampler(policy, decode)
    assert not sampler.graphs.enabled
    assert_same(sample(sampler), expected)
