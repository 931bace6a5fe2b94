"""The running sampler under episodes: KV reuse, scheduling, limits and modes."""

import signal
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from tests import tiny
from tests.rollout.stage import PATIENCE, RANDOM, SCRIPTED, Stage, add, call, encode, observations, script
from trunkline.cpu import linear
from trunkline.data.prompts import Prompt
from trunkline.rollout.episodes import episode_metrics
from trunkline.rollout.swift_turns import MultiTurnScheduler
from trunkline.sampling.padded import PaddedSampler
from trunkline.sampling.sampler import Request
from trunkline.sampling.tree_sampler import TreeSampler

QUESTIONS = ["Why?", "Why not, then?", "Rain is"]


class Echo(MultiTurnScheduler):
    """Both the length of an answer and the number of turns depend on what was sampled."""

    def check_finished(self, request, choice, turn):
        return sum(choice.token_ids) % 5 == 0

    def step(self, request, choice, turn):
        request.messages.append({"role": "user", "content": "x" * (sum(choice.token_ids) % 23)})
        return {"infer_request": request}


def ids(episodes):
    return [episode.ids for episode in episodes]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "falcon-rotary", "falcon-alibi", "lfm2-hybrid"])
def test_later_turns_have_the_stock_models_log_probs(family):
    stage = Stage(family, scheduler=Echo, max_turns=4)
    episodes = stage.run(*QUESTIONS, count=3, spec=RANDOM)
    stage.assert_stock(episodes, RANDOM.temperature)
    assert max(len(episode.turn_ids) for episode in episodes) == 4 > min(len(one.turn_ids) for one in episodes)
    for episode in episodes:
        assert episode.sample.target_ids == [token for turn in episode.turn_ids for token in turn]
        assert max(map(len, episode.turn_ids)) <= RANDOM.max_new_tokens


@pytest.mark.parametrize(("rows", "cache", "budget"), [(1, 10**6, 1), (2, 10**6, 999), (7, 10**6, 6), (99, 300, 999)])
def test_scheduling_changes_no_token_of_any_turn(rows, cache, budget):
    stage = Stage("gemma2", scheduler=Echo, max_turns=4)
    policy, decode = stage.sampler.policy, stage.renderer.text
    stage.runner = replace(stage.runner, sampler=PaddedSampler(policy, decode, 99, 10**6, use_cache=rows != 2))
    expected = ids(stage.run(*QUESTIONS, count=4, spec=RANDOM))
    policy.budget = budget
    stage.runner = replace(stage.runner, sampler=TreeSampler(policy, decode, rows, cache))
    assert ids(stage.run(*QUESTIONS, count=4, spec=RANDOM)) == expected


def test_each_token_goes_through_the_model_once(monkeypatch):
    stage = Stage(tools=[add])
    fed = stage.count_tokens()
    script(monkeypatch, ["~~~~" + call("add", a=1, b=2), call("add", a=3, b=4), "7"])
    episodes = stage.run("Sum?", count=3)
    distinct = {tuple(one.sample.ids[:end].tolist()) for one in episodes for end in range(1, len(one.sample.ids))}
    assert len({tuple(one.turn_ids[0]) for one in episodes}) == 3 and sum(fed) == len(distinct)
    stage.assert_stock(episodes)


def test_siblings_that_wrote_the_same_turn_can_part_after_it(monkeypatch):
    stage = Stage(tools=[add])
    script(monkeypatch, [call("add", a=1, b=2), "~~~~"])
    episodes = stage.run("Sum?", "Total?", count=3)
    assert len({tuple(one.turn_ids[1]) for one in episodes}) == 6
    stage.assert_stock(episodes)


def test_only_sampled_ids_are_trained_and_as_sampled(monkeypatch):
    stage = Stage(tools=[add])
    first, second = [*encode("su"), *encode("n"), *encode(call("add", a=1, b=2)), tiny.EOS], [*encode("3"), tiny.EOS]
    script(monkeypatch, [first, second])
    [episode] = stage.run("Sum?")
    assert len(encode("sun")) == 1 and episode.sample.target_ids == first + second
    between = encode("\n<|start|>user\n<tool_response>\n3\n</tool_response><|end|>\n<|start|>assistant\n")
    assert episode.ids == first + between + second
    assert episode.sample.ids.tolist() == [*stage.prompt("Sum?").ids, *episode.ids]


@pytest.mark.parametrize("family", ["llama", "falcon-alibi", "t5"])
def test_groups_that_join_late_are_those_of_one_batch(family):
    stage = Stage(family)
    prompts = [Prompt(text, tuple(encode(text)), {}, text) for text in QUESTIONS]
    expected = stage.sampler.sample([Request(one.ids, 3, (at,)) for at, one in enumerate(prompts)], RANDOM)
    with stage.runner.open(RANDOM, 5) as batch:
        batch.submit(prompts[0], 3, (0,))
        batch.submit(prompts[1], 3, (1,))
        groups = [batch.next_group()]
        batch.submit(prompts[2], 3, (2,))
        groups += [batch.next_group(), batch.next_group()]
    assert [ids(group) for group in groups] == [[one.target_ids for one in group] for group in expected]
    assert groups[2][0].sample.policy_version == 5 and isinstance(groups[2][0].reply, str)
    assert episode_metrics(groups[0]) == {}
    stage.assert_stock(groups[2], RANDOM.temperature)


@pytest.mark.parametrize("family", ["llama", "falcon-alibi"])
def test_a_slow_tool_holds_up_only_its_own_episode(monkeypatch, family):
    released = threading.Event()

    def wait():
        """Waits."""
        return released.wait(PATIENCE)

    async def release():
        """Releases."""
        released.set()

    stage = Stage(family, tools=[wait, release, add])
    script(monkeypatch, {"Slow": [call("wait"), "ok"], "Quick": [call("add", a=1, b=1), call("release"), "ok"]})
    slow, quick = stage.run("Slow", "Quick")
    assert (observations(slow), observations(quick)) == (["True"], ["2", "None"])
    stage.assert_stock([slow, quick])


@pytest.mark.parametrize(
    ("options", "turns"),
    [({"max_turns": 1}, 1), ({"max_tool_calling_iterations": 0}, 1), ({"max_tool_calling_iterations": 2}, 3)],
)
def test_the_turn_limit_holds_and_the_last_calls_are_not_run(monkeypatch, options, turns):
    stage = Stage(tools=[add], **options)
    script(monkeypatch, [call("add", a=1, b=2)])
    [episode] = stage.run("Sum?")
    assert (len(episode.turn_ids), episode.counts["calls"], episode.sample.finish_reason) == (turns, turns - 1, "stop")


@pytest.mark.parametrize("family", ["llama", "falcon-alibi"])
@pytest.mark.parametrize("bound", ["tokens", "context"])
def test_token_limits_count_tool_output(monkeypatch, family, bound):
    stage = Stage(family, tools=[add])
    script(monkeypatch, [call("add", a=1, b=2), "It is 3."])
    [whole] = stage.run("Sum?")
    (first, second), length = map(len, whole.turn_ids), len(whole.ids)
    for limit, expected in [(length, length), (length - 1, length - 1), (length - second, first), (9, 9)]:
        if bound == "context":
            stage.runner = replace(stage.runner, context=len(stage.prompt("Sum?").ids) + limit)
        [cut] = stage.run("Sum?", **{"max_new_tokens": limit} if bound == "tokens" else {})
        assert cut.ids == whole.ids[:expected] and (cut.sample.finish_reason == "stop") == (limit == length)
        assert observations(cut) == (["3"] if expected > first else [])


def test_the_token_limit_can_be_for_each_turn(monkeypatch):
    stage = Stage(tools=[add], completion_length_limit_scope="per_round")
    script(monkeypatch, [call("add", a=1, b=2), "x" * 200])
    [episode] = stage.run("Sum?", max_new_tokens=90)
    assert (len(episode.turn_ids[1]), episode.sample.finish_reason) == (90, "length")
    stage.assert_stock([episode])


def test_a_padded_batch_of_long_and_short_rows_stays_in_the_context():
    stage = Stage("roberta-decoder", scheduler=Echo, max_turns=5, context=120)
    lengths = []
    stage.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: lengths.append(x[0].shape[1] + (lengths[-1] if x[0].shape[1] == 1 else 0))
    )
    episodes = stage.run("Why?", "Why?" * 22, count=3, spec=RANDOM)
    assert max(len(episode.sample.ids) for episode in episodes) <= 120 and max(lengths) <= 120


def test_a_stop_string_ends_a_turn_and_the_template_closes_it(monkeypatch):
    stage = Stage(tools=[add])
    script(monkeypatch, [call("add", a=1, b=2) + " and so on", "3"])
    [episode] = stage.run("Sum?", stop_strings=("</tool_call>", "assistant\n"))
    assert stage.renderer.text(episode.ids, special=True).count("</tool_call><|end|>\n<|start|>user") == 1
    assert episode.sample.target_ids == [*encode(call("add", a=1, b=2) + "3"), tiny.EOS]


def test_the_model_is_plain_between_groups_and_is_packed_once(monkeypatch):
    stage, packed = Stage(), []
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(linear, "packed", lambda weight, _: packed.append(weight) or (lambda x: x @ weight.T))
    attention = stage.model.train().config._attn_implementation
    with stage.runner.open(RANDOM, 0) as batch:
        for at in range(2):
            batch.submit(stage.prompt("Why?"), 2, (at,))
            batch.next_group()
            assert torch.is_grad_enabled() and stage.model.config._attn_implementation == attention
            assert all(module.training and "forward" not in vars(module) for module in stage.model.modules())
    assert len(packed) == len(set(packed)) > 0


def test_ctrl_c_ends_a_wait_for_tools_and_restores_the_model(monkeypatch):
    waited, released, returned = threading.Event(), threading.Event(), []

    def hang():
        """Hangs."""
        waited.wait(PATIENCE)
        signal.raise_signal(signal.SIGINT)
        returned.append(released.wait(PATIENCE))

    @contextmanager
    def waiting():
        waited.set()
        yield

    stage = Stage(tools=[hang])
    stage.runner = replace(stage.runner, waiting=waiting)
    stage.model.train()
    script(monkeypatch, [call("hang")])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            stage.run("Go", spec=SCRIPTED)
        assert not returned and torch.is_grad_enabled() and all(module.training for module in stage.model.modules())
    finally:
        released.set()
        signal.signal(signal.SIGINT, before)
