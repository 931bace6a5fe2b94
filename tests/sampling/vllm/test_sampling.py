"""What a real server draws, against the stock forward and the built-in sampler."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import naive, runs, tiny
from tests.sampling.vllm.servers import EXACT, LONG, NEEDS_VLLM, gap_to_stock, grpo, metrics, model, through
from trunkline.errors import TrunklineError
from trunkline.sampling.sampler import Request
from trunkline.types import GAP, SamplingSpec

pytestmark = NEEDS_VLLM
IDS = tuple(tiny.tokenizer()(LONG)["input_ids"])
PLAIN = SamplingSpec(12)


def draw(trainer, spec=PLAIN, count=4, key=0):
    return trainer.engine.sampler.sample([Request(IDS, count, (key,))], spec)[0]


def test_logprobs_agree_before_and_after_an_update_on_a_cached_prompt(server):
    trainer, spec = grpo(server, rows=[{"prompt": LONG}] * 2, max_steps=1), replace(PLAIN, temperature=0.7)
    before, hits = draw(trainer, spec), server.count("prefix_cache_hits_total")
    assert gap_to_stock(trainer.model, before + draw(trainer, spec, key=1), 0.7) < EXACT
    assert server.count("prefix_cache_hits_total") >= hits + 256
    trainer.train()
    assert gap_to_stock(trainer.model, before, 0.7) > 0.1
    assert gap_to_stock(trainer.model, draw(trainer, spec), 0.7) < EXACT


def test_draws_follow_from_the_key(server):
    trainer = grpo(server)
    first, again, other = ([tuple(s.target_ids) for s in draw(trainer, key=key)] for key in (0, 0, 1))
    assert first == again and len({*first, *other}) == 8


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 0.0},
        {"top_k": 1},
        {"top_p": 1e-6},
        {"min_p": 1.0},
        {"temperature": 0.0, "repetition_penalty": 3.0},
        {"temperature": 0.0, "suppress_ids": tuple(range(100, 264))},
        {"temperature": 0.0, "stop_ids": tuple(range(100, 228)), "min_new_tokens": 5},
    ],
    ids=lambda change: "-".join(change),
)
def test_each_field_acts_as_on_the_built_in_sampler(server, change):
    [ours], [built_in] = (draw(t, replace(PLAIN, **change), 1) for t in (grpo(server), runs.grpo(model())))
    assert (ours.target_ids, ours.finish_reason) == (built_in.target_ids, built_in.finish_reason)


def test_a_stop_string_ends_a_row_with_the_token_that_completes_it(server):
    trainer, letters = grpo(server), tiny.tokenizer()("abc")["input_ids"]
    spec = SamplingSpec(200, 2.0, suppress_ids=tuple(set(range(tiny.VOCABULARY)) - set(letters)), stop_strings=("ab",))
    for sample in draw(trainer, spec, 8):
        text = tiny.tokenizer().decode(sample.target_ids)
        assert text.index("ab") == len(text) - 2 and sample.finish_reason == "stop"


def test_a_row_that_vllm_ends_early_is_continued(proxy, server):
    def shorten(path, body):
        return path == "/v1/completions" and (200, server.post(path, **body | {"max_tokens": 5}).json())

    trainer, greedy = grpo(proxy), replace(PLAIN, temperature=0.0)
    [whole], proxy.upset = draw(trainer, greedy, 1), shorten
    [pieces] = draw(trainer, greedy, 1)
    assert pieces.target_ids == whole.target_ids and gap_to_stock(trainer.model, [pieces]) < EXACT
    assert [body["max_tokens"] for body in proxy.bodies("/v1/completions")[-3:]] == [12, 7, 2]


@pytest.mark.parametrize("which", ["server", "plain"])
def test_logprobs_that_vllm_cannot_give_are_rescored_and_the_gap_is_still_its_own(which, request, said):
    trainer = grpo(request.getfixturevalue(which), temperature=0.7, top_k=5)
    rollout = trainer._method.collector(list(trainer._prepared.train)[:2], 4, 0)
    assert gap_to_stock(trainer.model, rollout.samples, 0.7) < EXACT
    trainer.train()
    low, high = (0, EXACT) if which == "server" else (1e-3, 0.05)  # bfloat16 rounds
    assert all(low < gap < high for gap in metrics())
    assert ("Serve with --dtype float32" in said()) == (which == "plain")


def test_entropies_come_from_the_trainer(server):
    """The mask keeps the most uncertain tokens, and one group has no advantage."""

    def reward(completion_ids, **_):
        return [0.0] * 4 + runs.spread_reward(completion_ids)[4:]

    trainer = grpo(server, rewards=reward, top_entropy_quantile=0.5)
    update = trainer._method.collect(0)
    assert len(update.samples) == 4 and update.samples[0].sampler_entropy is None
    for sample, chosen in zip(update.samples, update.loss.args[0].token_masks, strict=True):
        logits = trainer.model(torch.from_numpy(sample.ids)[None]).logits[0, sample.targets - 1].detach()
        entropy = torch.distributions.Categorical(logits=logits).entropy().numpy()
        assert entropy[chosen > 0].min(initial=np.inf) > entropy[chosen == 0].max(initial=0)
    trainer.train()
    assert all(3 < entropy < np.log(tiny.VOCABULARY) for entropy in metrics("entropy"))


def test_a_step_that_trains_on_nothing_still_has_a_gap(server):
    grpo(server, rewards=lambda completions, **_: [1.0] * len(completions), max_steps=1).train()
    assert 0 < metrics()[0] < EXACT


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", None])
def test_the_importance_correction_gives_the_gradient_worked_row_by_row(plain, mode):
    low, high, reward = 0.99, 1.01, runs.Recorder()
    options = {"vllm_importance_sampling_mode": mode} if mode else {"vllm_importance_sampling_correction": False}
    options |= {"vllm_importance_sampling_clip_min": low, "vllm_importance_sampling_clip_max": high}
    trainer = grpo(plain, rewards=reward, max_steps=1, scale_rewards="none", prompts_per_step=4, **options)
    sampler, samples = trainer.engine.sampler, []
    settle = sampler.settle
    sampler.settle = lambda drawn, *rest: samples.extend(drawn) or settle(drawn, *rest)
    gradient, stock, loss, outside = runs.first_gradient(trainer), model(), 0, []
    rewards = np.reshape(reward.calls[0]["rewards"], (4, 4))
    for sample, advantage in zip(samples, (rewards - rewards.mean(1, keepdims=True)).flat, strict=True):
        logprobs = naive.logprobs(stock, sample)
        log_ratio = logprobs.detach() - torch.from_numpy(sample.sampler_logprobs)
        ratio = (log_ratio.sum() if str(mode).startswith("sequence") else log_ratio).exp()
        outside += ((ratio < low) | (ratio > high)).flatten().tolist()
        weight = ratio.clamp(low, high) if str(mode).endswith("truncate") else ratio * (ratio >= low) * (ratio <= high)
        loss = loss - ((weight if mode else 1) * advantage * logprobs).sum()
    (loss / sum(len(sample.targets) for sample in samples)).backward()
    assert any(outside) and not all(outside)
    torch.testing.assert_close(gradient, naive.gradient(stock), atol=1e-6, rtol=1e-3)


def test_several_servers_share_the_work_and_all_get_the_weights(server, plain):
    before = [one.count("generation_tokens_total") for one in (server, plain)]
    runs.grpo(model(), **through(server, plain), stop_token_ids=None, min_new_tokens=0, prompts_per_step=6).train()
    drawn = [one.count("generation_tokens_total") - n for one, n in zip((server, plain), before, strict=True)]
    assert min(drawn) > 280 and max(metrics()) < 0.05 and metrics(f"{GAP}/limit") == [0.2, 0.2]  # the checks draw 88


def test_prompts_are_held_to_the_servers_context(server):
    with pytest.raises(TrunklineError, match="1,?024"):
        grpo(server, rows=[{"prompt": LONG * 4}])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"hidden_size": 32}, "264 x 64, and not 264 x 32"), ({"num_hidden_layers": 3}, "2 layers, and not 3")],
)
def test_a_model_of_another_shape_is_refused_before_any_weights_are_sent(proxy, change, message):
    with pytest.raises(TrunklineError, match=message):
        grpo(proxy, model(**change))
    assert [body["method"] for body in proxy.bodies("/collective_rpc")] == ["get_model_inspection"]
