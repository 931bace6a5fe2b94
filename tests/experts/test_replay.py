"""Router replay: what the sampler records, and what training does with it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import naive, runs, tiny
from tests.experts import mixtures
from tests.experts.mixtures import likelihood
from trunkline import GRPOConfig, RFTConfig, Sample, TrunklineError
from trunkline.sampling.sampler import Request, sequences_of
from trunkline.types import SamplingSpec

PROMPTS = [[9, 8, 7, 6, 5, *end] for end in ([20], [21, 22], [21, 23, 24])]


def routers_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def stock_routes(model, ids):
    """[tokens, layers, k], sorted."""
    found = []
    hooks = [router.register_forward_hook(lambda _, __, out: found.append(out[2])) for router in routers_of(model)]
    model(torch.tensor(np.array(ids))[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return np.sort(torch.stack(found, 1).numpy())


def routed(sample):
    """Gives each token experts that follow from the tokens so far, and that no router would choose."""
    first = (np.cumsum(sample.ids)[:, None] + np.arange(2)) % 8
    return replace(sample, routes=np.stack([first, (first + 3) % 8], -1).astype(np.int16))


def by_hand(family, output, chosen):
    """A router's output for the `chosen` experts, from each family's published formula."""
    if family == "llama4_text":
        return torch.zeros_like(output[1]).scatter(1, chosen, output[1].gather(1, chosen).sigmoid()), output[1]
    logits = output[0].gather(1, chosen)
    gates = (
        2.5 * logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True) if "deepseek" in family else logits.softmax(1)
    )
    return output[0], gates, chosen


@pytest.mark.parametrize("family", mixtures.NAMED)
def test_training_uses_the_recorded_experts_and_the_router_still_learns(family):
    model, rows = mixtures.model(family), list(map(routed, mixtures.rows()))
    free = [naive.logprobs(model, row).detach().numpy() for row in rows]
    for row in rows:
        hooks = [
            router.register_forward_hook(lambda _, __, out, own=own: by_hand(family, out, own))
            for router, own in zip(routers_of(model), torch.tensor(row.routes).long().unbind(1), strict=True)
        ]
        (-naive.logprobs(model, row).sum()).backward()
        for hook in hooks:
            hook.remove()
    expected, of_routers = naive.gradient(model), torch.cat([naive.gradient(one) for one in routers_of(model)])
    model.zero_grad()
    engine = mixtures.engine(model, router_replay=True, gradient_checkpointing=True, max_tokens_per_microbatch=30)
    engine.forward_backward(rows, likelihood)
    assert naive.relative_error(naive.gradient(model), expected) < 2e-5
    assert naive.relative_error(torch.cat([naive.gradient(one) for one in routers_of(model)]), of_routers) < 2e-5
    for reference in (engine.logprobs(rows, reference=True), [s.reference for s in engine.score(rows, reference=True)]):
        np.testing.assert_allclose(np.concatenate(reference), np.concatenate(free), atol=1e-4)


@pytest.mark.parametrize(("family", "steps"), [("qwen3_moe", 0), ("qwen3_moe", 3), ("qwen3_5_moe_text", 3)])
def test_the_sampler_records_the_route_of_every_token_that_it_fed(family, steps):
    engine = mixtures.engine(mixtures.model(family), router_replay=True, max_cache_tokens=50)  # so that prompts wait
    engine.sampler.steps_per_sync = steps
    groups = engine.sample(PROMPTS, n=3, max_new_tokens=8, top_k=2, stop_token_ids=list(range(4, 50)))
    samples = [sample for group in groups for sample in group]
    assert len({len(sample.targets) for sample in samples}) > 1
    for sample in samples:
        assert np.array_equal(np.sort(sample.routes[:-1]), stock_routes(engine.model, sample.ids[:-1]))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoehybrid"])
def test_the_routes_of_an_episode_follow_its_turns(family):
    engine = mixtures.engine(mixtures.model(family), router_replay=True)
    sequences = sequences_of(Request(tuple(PROMPTS[0]), 3, (0,)))
    with engine.sampler.open(SamplingSpec(4), span=16) as stream, stream.running():
        for seq in sequences:
            seq.resumable = True
        stream.submit(sequences)
        while stream.ready:
            stream.step()
        # One turn is kept whole, one is cut, and one is cut and then given some of its own tokens again.
        for seq, keep, again in zip(sequences, (4, 1, 1), (0, 0, 2), strict=True):
            seq.begin_turn(keep, [*seq.tokens[keep : keep + again], 30, 31], 10)
            stream.resume(seq)
        while stream.ready:
            stream.step()
    for sample in (seq.to_sample(0) for seq in sequences):
        assert np.array_equal(np.sort(sample.routes[:-1]), stock_routes(engine.model, sample.ids[:-1]))


def test_a_shared_token_has_one_route_in_every_micro_batch():
    engine, rows = mixtures.engine(mixtures.model(), router_replay=True), list(map(routed, mixtures.rows()))
    rows = [replace(row, routes=(row.routes + at) % 8) for at, row in enumerate(rows)]
    rows.append(Sample.of(rows[0].ids[:7], [5, 6]))  # it was not sampled, so it has no routes
    together = np.concatenate(engine.logprobs(rows))
    engine.policy.budget = 1
    np.testing.assert_allclose(np.concatenate(engine.logprobs(rows)), together, atol=1e-5)


def test_a_resumed_rollout_keeps_its_routes():
    def weights(folder, resume=None, replay=True):
        options = {"num_iterations": 2, "save_strategy": "steps", "save_steps": 1, "optim": "sgd", "learning_rate": 0.3}
        trainer = runs.grpo(mixtures.model(), output_dir=folder, router_replay=replay, **options)
        trainer.train(resume)
        return naive.weights(trainer.model)

    whole = weights("whole")
    assert torch.equal(weights("resumed", "whole/checkpoint-1"), whole)
    assert (weights("free", "whole/checkpoint-1", replay=False) - whole).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (tiny.model, "is not a mixture of experts"),
        (lambda: mixtures.model("phimoe"), "do not choose their experts with a top-k"),
        (lambda: mixtures.model("deepseek_v2"), "give no weight to some of the experts"),
    ],
)
def test_a_router_that_cannot_repeat_a_route_is_refused(model, why):
    with pytest.raises(TrunklineError, match=f"router_replay cannot be used with .* {why}"):
        mixtures.engine(model(), router_replay=True)


def test_samplers_and_samples_that_cannot_give_routes_are_refused():
    for config, options in ((GRPOConfig, {"use_vllm": True}), (RFTConfig, {})):
        with pytest.raises(TrunklineError, match="router_replay cannot be used"):
            config(router_replay=True, **options)
    engine, row = mixtures.engine(mixtures.model("qwen3_moe"), router_replay=True), routed(mixtures.rows()[1])
    with pytest.raises(TrunklineError, match=r"routes must have the shape \[11, 2, 2\]"):
        engine.logprobs([replace(row, ids=row.ids[:-1], weights=row.weights[:-1])])
    engine.policy.extend = None  # so that the fast sampler fails its probe
    with pytest.raises(TrunklineError, match="router_replay needs the fast sampler"):
        engine.sample(PROMPTS)


def test_samples_of_other_weights_and_given_text_keep_their_own_routes():
    engine, new = mixtures.engine(mixtures.model(), router_replay=True), list(map(routed, mixtures.rows()))
    old = [replace(row, routes=(row.routes + 3) % 8, policy_version=-5) for row in new]
    apart = [row for part in (new, old, mixtures.rows()) for row in engine.logprobs(part)]
    together = engine.logprobs(new + old + mixtures.rows())
    np.testing.assert_allclose(np.concatenate(together), np.concatenate(apart), atol=1e-5)
    assert np.abs(apart[2] - apart[8]).max() > 1e-2
