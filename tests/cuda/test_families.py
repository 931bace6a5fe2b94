"""Every family on the card, on rows long enough for FlexAttention, beside the stock model."""

import copy

import numpy as np
import pytest
import torch

from tests import naive, runs, tiny
from trunkline.model.probe import TOLERANCE, build_policy
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.sampler import Request
from trunkline.types import SamplingSpec

FAMILIES = [*tiny.FAMILIES, *tiny.MULTIMODAL, *tiny.RECENT]
# FlexAttention needs heads of 16 or more.
WIDER = {"gpt2": {"hidden_size": 64}, "llama": {"head_dim": 24}, "gemma4": {"head_dim": 16, "global_head_dim": 32}}
WIDER |= {
    family: {"head_dim": 16} for family in ("gemma2", "mistral-sliding", "qwen3-moe", "gemma3", "gpt-oss", "llama4")
}
IDS = np.random.default_rng(0).integers(4, 200, (3, 150))


def model_of(family):
    return tiny.model(family, **WIDER.get(family, {}))


@pytest.mark.parametrize("family", FAMILIES)
def test_grpo_in_fp32_has_the_gradient_of_the_cpu(family):
    rows = [{"prompt": "Count " * 25 + row["prompt"] * 3} for row in runs.ROWS]
    options = {"rows": rows, "max_steps": 1, "max_completion_length": 24, "num_generations": 2, "bf16": False}
    cpu, card = (
        runs.first_gradient(runs.grpo(model_of(family), output_dir=str(use_cpu), use_cpu=use_cpu, **options))
        for use_cpu in (True, False)
    )
    assert naive.relative_error(card, cpu) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_and_scoring_in_bf16_agree_with_the_stock_model(family, said):
    stock = model_of(family).cuda()
    policy = build_policy(copy.deepcopy(stock), torch.bfloat16)
    sampler = build_sampler(policy, str, tiny.PAD if family == "t5" else None)
    requests = [Request(tuple(ids.tolist()), 2, (number,)) for number, ids in enumerate(IDS)]
    samples = [sample for group in sampler.sample(requests, SamplingSpec(24)) for sample in group]
    with torch.no_grad():
        expected = torch.cat([naive.logprobs(stock, sample) for sample in samples]).cpu().numpy()
    for logprobs in ([one.sampler_logprobs for one in samples], [one.logprobs for one in policy.score(samples)]):
        assert np.abs(np.concatenate(logprobs) - expected).mean() < TOLERANCE[torch.bfloat16]
    if family in tiny.TREE | tiny.RECENT:
        assert policy.fallback is None and sampler.steps_per_sync and sampler.graphs.enabled, said()
    assert policy.flex or family not in WIDER, said()
