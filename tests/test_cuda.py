"""Each path that only a GPU takes, beside the plain one."""

import numpy as np
import pytest
import torch

from tests import naive, tiny
from tests.rollout.test_bursts import assert_same
from tests.rollout.test_samplers import decode, sample
from trunkline.model.probe import TOLERANCE, build_policy
from trunkline.rollout.choose import build_sampler
from trunkline.sample import Sample

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
IDS = np.random.default_rng(0).integers(4, 200, (64, 100))
SAMPLES = [Sample.of(IDS[0, :20], ids) for ids in IDS]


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
    assert sampler.burst and sampler.graphs.enabled
    sampler.burst = 0
    assert_same(ours, sample(sampler))


def test_bf16_graphs_agree_with_the_trainer():
    policy = policy_of("llama", torch.bfloat16)
    sampler = build_sampler(policy, decode)
    samples = sample(sampler)
    gaps = [one.sampler_logprobs - s.logprobs for one, s in zip(samples, policy.score(samples, 0.8), strict=True)]
    assert sampler.graphs.enabled and np.abs(np.concatenate(gaps)).mean() < TOLERANCE[torch.bfloat16]


def test_a_forward_that_syncs_decodes_without_graphs():
    policy = policy_of("llama")
    expected = sample(build_sampler(policy, decode))
    policy.model.model.norm.register_forward_hook(lambda _, x, output: output + 0 * float(output.sum()))
    sampler = build_sampler(policy, decode)
    assert not sampler.graphs.enabled
    assert_same(sample(sampler), expected)
