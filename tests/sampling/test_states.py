"""The built-in sampler on models with recurrent layers, sinks and chunks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import naive, tiny
from tests.rollout.stage import RANDOM, Stage, add, call, script
from tests.rollout.test_episodes import QUESTIONS, Echo
from tests.sampling.test_multi_step import SHORT, Taped, assert_same, pair  # noqa: F401
from tests.sampling.test_samplers import decode, sample, tokens
from trunkline.model.footprint import Footprint
from trunkline.model.probe import build_policy
from trunkline.rollout.swift_turns import MultiTurnScheduler
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.padded import PaddedSampler
from trunkline.sampling.sampler import Request, sequences_of
from trunkline.sampling.tree_sampler import TreeSampler
from trunkline.types import SamplingSpec

STEM = tuple(range(40, 100))


def distinct(samples):
    return len({tuple(one.ids[:end].tolist()) for one in samples for end in range(1, len(one.ids))})


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron-h", "jamba", "gpt-oss", "llama4"])
def test_rows_that_wait_for_a_slot_have_the_stock_log_probs(family):
    policy = build_policy(model := tiny.model(family))
    ours = sample(TreeSampler(policy, decode, 7, 10**6), SHORT)
    for one in ours:
        assert np.allclose(one.sampler_logprobs, naive.logprobs(model, one, 0.8).detach(), atol=1e-4)
    assert tokens(ours) == tokens(sample(PaddedSampler(policy, decode, 99, 10**6, pad=False), SHORT))


@pytest.mark.parametrize(("rows", "budget"), [(99, 999), (3, 999), (99, 1)], ids=["at once", "in turn", "in parts"])
def test_each_distinct_prefix_is_prefilled_once(rows, budget):
    policy, fed = build_policy(model := tiny.model("qwen3.5")), []
    policy.budget = budget
    requests = [Request((*STEM, *[first] * (first - 2)), 3, (first,)) for first in range(4, 10)]
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, x: fed.append(x[0].numel())):
        samples = sample(TreeSampler(policy, decode, rows, 10**6), SHORT, requests)
    assert sum(fed) == distinct(samples)
    for one in samples:
        assert np.allclose(one.sampler_logprobs, naive.logprobs(model, one, 0.8).detach(), atol=1e-4)


@pytest.mark.parametrize("family", ["granite-hybrid", "jamba", "llama4"])
def test_a_turn_continues_without_a_new_prefill(family, monkeypatch):
    stage = Stage(family, tools=[add])
    fed = stage.count_tokens()
    script(monkeypatch, ["~~~~" + call("add", a=1, b=2), "7"])
    episodes = stage.run("Sum?", count=2)
    assert sum(fed) == distinct([one.sample for one in episodes])
    stage.assert_stock(episodes)


@pytest.mark.parametrize("family", ["qwen3.5", "mamba"])
def test_a_revised_turn_starts_again_from_the_prompts_state(family):
    class Cut(MultiTurnScheduler):
        def step(self, request, choice, turn):
            request.messages.append({"role": "user", "content": "More."})
            return {"infer_request": request, "response_token_ids": choice.token_ids[: 2 + turn]}

    stage = Stage(family, scheduler=Cut, max_turns=3)
    episodes = stage.run(*QUESTIONS, count=2, spec=replace(RANDOM, min_new_tokens=9))
    assert max(len(one.turn_ids) for one in episodes) == 3
    stage.assert_stock(episodes, RANDOM.temperature)


@pytest.mark.parametrize("family", ["qwen3.5", "granite-hybrid", "gpt-oss", "llama4"])
def test_recorded_steps_draw_the_same_tokens(family, pair):  # noqa: F811
    plain, multi_step = pair(family, rows=7, taped=family == "qwen3.5")  # on a CPU, experts read their routes
    assert_same(sample(multi_step, SHORT), sample(plain, SHORT))
    assert_same(sample(multi_step, SHORT), sample(plain, SHORT))


@pytest.mark.parametrize("stop_strings", [(), ("a", "e", "T", "1")])
def test_several_steps_at_once_leave_the_state_of_a_finished_turn_alone(stop_strings, monkeypatch):
    monkeypatch.setattr("trunkline.model.head.usable", lambda: False)
    stage = Stage("qwen3.5", scheduler=Echo, max_turns=4)
    stage.sampler.policy.fast_layers = False
    stage.sampler.steps_per_sync, stage.sampler.graphs = 5, Taped()
    episodes = stage.run(*QUESTIONS, count=3, spec=replace(RANDOM, stop_strings=stop_strings))
    assert max(len(one.turn_ids) for one in episodes) > 2 and bool(stage.sampler.graphs.captures) != bool(stop_strings)
    stage.assert_stock(episodes, RANDOM.temperature)


def test_the_states_count_against_the_cache():
    policy = build_policy(tiny.model("qwen3.5", linear_key_head_dim=32, linear_value_head_dim=32))
    per_token, budget = 2 * 2 * 16 * 4, 1000  # one attention layer with two heads of 16
    sampler, most = build_sampler(policy, decode, max_tokens=budget), 0
    with sampler.open(SamplingSpec(8)) as stream, stream.running():
        for number in range(20):
            stream.submit(sequences_of(Request((5, 6 + number), 2, (number,))))
        while stream.ready:
            stream.step()
            most = max(most, stream.cache.nbytes)
    assert budget * per_token / 2 < most <= budget * per_token


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_that_share_keys_and_values_share_their_store(dtype):
    policy = build_policy(tiny.model("gemma4"), dtype)  # of four layers, the last two reuse what the first two computed
    with TreeSampler(policy, decode, 99, 10**6).open(SHORT) as stream, stream.running():
        stream.submit(sequences_of(Request(STEM, 1, (0,))))
        stream.step()
        assert len(stream.cache.prompts.layers) == 2
        assert stream.cache.nbytes == len(STEM) * Footprint(policy, "cpu").cache_per_token


@pytest.mark.parametrize("family", ["nemotron-h", "falcon-h1"])
def test_a_single_token_keeps_to_the_limits_of_the_time_step(family):
    scales = {"ssm_multipliers": [1.0, 1.0, 1.0, 1.0, 0.5]} if family == "falcon-h1" else {}
    model = tiny.model(family, time_step_limit=(0.05, 0.1), **scales)
    sampler = build_sampler(build_policy(model), decode)
    assert isinstance(sampler, TreeSampler)
    for one in sample(sampler, SHORT)[::3]:
        assert np.allclose(one.sampler_logprobs, naive.logprobs(model, one, 0.8).detach(), atol=2e-5)


@pytest.mark.parametrize(("family", "passes"), [("llama", 1), ("qwen3.5", 2)])
def test_waiting_prompts_reuse_each_of_two_system_messages(family, passes):
    """The first prefill has both messages and no common trunk, so a hybrid takes its snapshots in the second."""
    policy, fed = build_policy(model := tiny.model(family)), []
    requests = [Request((*[5 + number % 2] * 150, 10 + number), 1, (number,)) for number in range(12)]
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, x: fed.append(x[0].numel())):
        samples = sample(TreeSampler(policy, decode, 2, 10**6), SamplingSpec(2), requests)
    assert sum(fed) == passes * 2 * 150 + 12 * 2
    for one in samples[-2:]:
        assert np.allclose(one.sampler_logprobs, naive.logprobs(model, one).detach(), atol=1e-4)
