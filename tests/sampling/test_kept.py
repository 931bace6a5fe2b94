"""Graphs that outlive a rollout. The simulated GPU replays them on the recorded addresses, and runs no Python."""

import gc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.device.simulated import simulated
from tests.sampling.test_samplers import REQUESTS, decode, tokens
from trunkline.model.fp32 import tf32_products
from trunkline.model.heads import guided_scores, ilql_heads
from trunkline.model.probe import build_policy
from trunkline.model.reference import Reference
from trunkline.model.sharding.gathered import shard_frozen
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.sampler import Request, sequences_of
from trunkline.sampling.tree_sampler import TreeSampler
from trunkline.types import SamplingSpec

SPEC, FEW = SamplingSpec(6), REQUESTS[:2]


@pytest.fixture
def device():
    with simulated() as device:
        yield device


def multi_step(policy):
    sampler = TreeSampler(policy, decode, 99, 10**6)
    sampler.steps_per_sync = 4
    return sampler


def sampler_of(dtype=torch.bfloat16, lora=False):
    model = tiny.model(num_hidden_layers=1)
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    return multi_step(build_policy(model.to("cuda"), dtype))


def rollout(sampler, spec=SPEC, requests=FEW, hook=None):
    return [one for group in sampler.sample(requests, spec, hook=hook) for one in group]


def captures(device, sampler, **options):
    """Makes a rollout, which must be that of a new sampler to the last bit, and returns how many graphs it recorded."""
    with device.counting() as counts:
        ours = rollout(sampler, **options)
    expected = rollout(multi_step(sampler.policy), **options)
    assert tokens(ours) == tokens(expected) and counts.replayed.total()
    assert all(np.array_equal(a.sampler_logprobs, b.sampler_logprobs) for a, b in zip(ours, expected, strict=True))
    return counts.captures.total()


@torch.no_grad()
def update(policy):
    for weight in policy.trainable().values():
        weight.add_(torch.randn_like(weight), alpha=0.05)


@pytest.mark.parametrize(("dtype", "lora"), [(torch.float32, False), (torch.bfloat16, False), (torch.float16, True)])
def test_later_rollouts_replay_the_first_ones_graphs_on_the_new_weights(device, dtype, lora):
    sampler = sampler_of(dtype, lora)
    reference, first = Reference(sampler.policy), rollout(sampler)
    update(sampler.policy)
    reference.score(first)  # which swaps other tensors in, and back
    assert captures(device, sampler) == 0
    assert tokens(rollout(sampler)) != tokens(first)


@pytest.mark.slow
def test_other_prompts_reuse_them_until_the_cache_must_grow(device):
    sampler = sampler_of()
    rollout(sampler)
    other, long = ([Request(tuple(range(at, at + size)), 3, (at,)) for at in (9, 30)] for size in (11, 70))
    assert captures(device, sampler, requests=other) == 0
    assert captures(device, sampler, requests=long) == 1
    assert captures(device, sampler, requests=other) == 1  # of the sizes that a resumed run would use
    assert captures(device, sampler, requests=long) == 0


@pytest.mark.slow
def test_padding_in_a_kept_graph_leaves_the_parked_rows_of_a_larger_rollout_alone(device):
    def run_turns(sampler, limits):
        """Returns the log-probs of a second turn, which begins when every row has ended its first."""
        rows = sequences_of(replace(FEW[0], count=len(limits)))
        for row, limit in zip(rows, limits, strict=True):
            row.limit, row.resumable = limit, True
        with sampler.open(SPEC, span=12) as stream, stream.running():
            stream.submit(rows)
            while stream.ready:
                stream.step()
            for row in rows:
                row.begin_turn(len(row.tokens), [50], len(row.tokens) + 2)
                stream.resume(row)
            stream.step()
        return [row.logprobs[-1] for row in rows]

    sampler, ragged = sampler_of(), [9] * 3 + [3] * 5
    run_turns(sampler, [3] * 8)  # which makes the cache large enough for all
    run_turns(sampler, [3] * 4)  # which records a step for 4 branches, with no others beside them
    with device.counting() as counts:
        ours = run_turns(sampler, ragged)
    assert not counts.captures and ours == run_turns(multi_step(sampler.policy), ragged)


def move(policy):
    weight = policy.model.get_input_embeddings().weight
    weight.data = weight.data.flip(0)


def rescale(policy):
    policy.model.get_base_model().model.layers[0].self_attn.v_proj.scaling["default"] = 3.0


CHANGES = {
    "a moved weight": move,
    "a disabled adapter": lambda policy: policy.model.base_model.disable_adapter_layers(),
    "an adapter's scale": rescale,
    "attention's scale": lambda policy: setattr(
        policy.model.get_base_model().model.layers[0].self_attn, "scaling", 2.0
    ),
    "a hook": lambda policy: policy.model.get_base_model().model.norm.register_forward_hook(lambda _, x, y: 2 * y),
    "the precision": lambda policy: setattr(policy, "dtype", torch.float16),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_model_that_has_changed_is_recorded_again(device, change):
    sampler = sampler_of(lora=True)
    rollout(sampler)
    CHANGES[change](sampler.policy)
    assert captures(device, sampler) == 1


def test_allowing_tf32_records_them_again(device):
    sampler = sampler_of(torch.float32)
    rollout(sampler)
    with tf32_products(True):
        assert captures(device, sampler) == 1


def test_the_comparison_catches_a_stale_graph(device, monkeypatch):
    monkeypatch.setattr("trunkline.sampling.tree_sampler.step_signature", lambda *_: [])
    sampler = sampler_of(lora=True)
    rollout(sampler)
    rescale(sampler.policy)
    with pytest.raises(AssertionError):
        captures(device, sampler)


@pytest.mark.slow
def test_the_reference_and_other_settings_are_recorded_again(device):
    sampler = sampler_of()
    reference = Reference(sampler.policy)
    update(sampler.policy)
    rollout(sampler)
    with reference.installed():
        assert captures(device, sampler) == 1
    assert captures(device, sampler) == 1
    assert captures(device, sampler, spec=replace(SPEC, temperature=0.5, top_p=0.8)) == 1


@pytest.mark.slow
def test_a_hook_is_known_by_what_it_computes(device):
    sampler = sampler_of()
    heads = {name: head.to("cuda") for name, head in ilql_heads(sampler.policy, True).items()}
    found = [captures(device, sampler, hook=partial(guided_scores, heads, beta)) for beta in (1.0, 1.0, 4.0)]
    assert found == [1, 0, 1]


@pytest.mark.slow
def test_a_rollout_inside_another_has_a_cache_of_its_own(device):
    sampler = sampler_of()
    expected = rollout(sampler)
    with sampler.open(SPEC):
        assert captures(device, sampler) == 1
    assert tokens(rollout(sampler)) == tokens(expected)


def test_freeing_one_samplers_graphs_leaves_those_of_another_whole(device):
    sampler, other = sampler_of(), sampler_of()
    rollout(other)
    rollout(sampler)
    other.keeper.release()
    assert captures(device, sampler) == 0


def test_an_abandoned_samplers_graphs_are_not_collected_during_a_capture(device):
    held = [sampler_of()]
    rollout(held[0])
    held[0].cycle = held[0]

    def abandon(_, logits):
        if device.capture:
            held.clear()
            if gc.isenabled():  # the collector may run at any allocation
                gc.collect()
        return logits

    rollout(sampler_of(), hook=abandon)
    assert not held and gc.isenabled()


def test_a_first_graph_that_does_not_fit_leaves_later_ones_a_pool(device):
    failures = [torch.OutOfMemoryError("CUDA out of memory.")]

    def fail_once(_, logits):
        if device.capture and failures:
            raise failures.pop()
        return logits

    sampler, rows = sampler_of(), sequences_of(replace(FEW[0], count=2))
    rows[0].limit = 3  # so that the second run of steps has another shape
    with device.counting() as counts, sampler.open(SamplingSpec(9), fail_once) as stream, stream.running():
        stream.submit(rows)
        while stream.ready:
            stream.step()
    assert not failures and sampler.graphs.enabled and counts.replayed.total()


@pytest.mark.slow
def test_a_sync_in_half_precision_alone_is_refused_before_it_breaks_a_capture(device, said):
    def check(_, __, output):
        return output + 0 * float(output.sum()) if output.dtype == torch.bfloat16 else output

    policy = sampler_of().policy
    policy.model.model.layers[0].mlp.register_forward_hook(check)
    assert not build_sampler(policy, decode).graphs.enabled and "without CUDA graphs" in said()


def test_inference_mode_leaves_nothing_that_a_later_rollout_cannot_write_to(device):
    sampler = sampler_of()
    with torch.inference_mode(), sampler.open(SPEC):
        pass
    assert sampler.keeper.take() is None


@pytest.mark.slow
def test_sharded_weights_leave_no_copy_behind(device, monkeypatch):
    monkeypatch.setattr(
        "trunkline.model.sharding.shards.Shard.gather", lambda shard, _: shard.part.view(shard.shape).clone()
    )
    policy = sampler_of().policy
    shard_frozen(policy)
    sampler = build_sampler(policy, decode)
    rollout(sampler)
    assert sampler.inner.steps_per_sync and sampler.inner.keeper.take() is None


@pytest.mark.parametrize("reason", ["little room", "an error", "deleted"])
@pytest.mark.slow
def test_the_memory_is_given_back(device, reason):
    sampler = sampler_of()
    policy = sampler.policy
    gc.collect()
    before = device.allocated
    rollout(sampler)
    kept = device.allocated - before
    assert kept > 10_000
    if reason == "deleted":
        del sampler
    elif reason == "little room":
        device.memory = before + 3 * kept
        rollout(sampler)
    else:
        with pytest.raises(ZeroDivisionError):
            rollout(sampler, hook=lambda *_: 1 / 0)
    gc.collect()
    assert device.allocated == before and policy


def test_a_pass_that_runs_out_of_memory_gets_it_back_before_its_batches_shrink(device):
    sampler = sampler_of()
    policy, samples = sampler.policy, rollout(sampler)
    budget, device.peak = policy.budget, device.allocated
    policy.score(samples)
    device.memory = device.peak - 1000
    policy.score(samples)
    assert policy.budget == budget
    device.memory = 10**9
    rollout(sampler)
    assert sampler.keeper.take() is None
