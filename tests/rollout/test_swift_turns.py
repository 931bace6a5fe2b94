"""Schedulers written for ms-swift."""

import json
import threading

import pytest

from tests import tiny
from tests.rollout.stage import PATIENCE, Stage, call, encode, script
from trunkline import TrunklineError
from trunkline.config.online import TurnOptions
from trunkline.rollout.episodes import episode_metrics
from trunkline.rollout.swift_turns import MultiTurnScheduler, environment_of, multi_turns


def scheduler(change):
    """One whose `step` is `change(request, choice)`, which may return more keys."""

    class Custom(MultiTurnScheduler):
        def step(self, infer_request, response_choice, current_turn):
            return {"infer_request": infer_request} | (change(infer_request, response_choice) or {})

    return Custom


def run(monkeypatch, change, turns=("one two", "three"), **options):
    stage = Stage(scheduler=scheduler(change), **{"max_turns": 2} | options)
    script(monkeypatch, list(turns))
    fed = stage.count_tokens()
    [episode] = stage.run("Go")
    tokens = sum(fed)
    stage.assert_stock([episode])
    text, trained = (stage.renderer.text(ids, special=True) for ids in (episode.ids, episode.sample.target_ids))
    return episode, text, trained, tokens


def test_hooks_get_the_chat_the_row_and_the_reply(monkeypatch):
    seen = []

    class Retry(MultiTurnScheduler):
        def check_finished(self, infer_request, response_choice, current_turn):
            seen.append((current_turn, len(infer_request.messages), response_choice.finish_reason))
            return response_choice.message.content == infer_request.data_dict["solution"]

        def step(self, infer_request, response_choice, current_turn):
            assert self.tokenizer.decode(response_choice.token_ids[:-1]) == infer_request.messages[-1]["content"]
            assert len(self._extract_logprobs_from_choice(response_choice)) == len(response_choice.token_ids)
            infer_request.messages.append({"role": "user", "content": "Again."})
            arguments = json.loads(response_choice.message.tool_calls[0].function.arguments)
            return {"infer_request": infer_request, "rollout_infos": arguments}

    monkeypatch.setitem(multi_turns, "retry", Retry)
    stage = Stage(scheduler="retry", max_turns=5)
    script(monkeypatch, [call("guess", number=3), "4"])
    prompt = stage.prompt("Go", solution="4")
    [episode] = stage.run(prompt)
    assert seen == [(1, 2, "stop"), (2, 4, "stop")] and episode.infos == {"number": 3, "num_turns": 2}
    assert [message["content"] for message in episode.reply] == [call("guess", number=3), "Again.", "4"]
    whole = stage.renderer.tokenizer.apply_chat_template(prompt.content + episode.reply, tokenize=False)
    assert episode.sample.ids.tolist() == encode(whole.removesuffix("\n"))


def test_text_added_to_the_reply_is_continued_and_not_trained(monkeypatch):
    def hint(request, choice):
        request.messages[-1]["content"] += " Wait: "

    episode, text, trained, fed = run(monkeypatch, hint, ["one", "two", "three"], max_turns=3)
    assert (text, trained) == ("one Wait: two Wait: three<|end|>", "onetwothree<|end|>")
    assert episode.reply == [{"role": "assistant", "content": "one Wait: two Wait: three"}]
    assert fed == len(episode.sample.ids) - 1


@pytest.mark.parametrize("with_ids", [False, True])
def test_a_reply_can_be_cut_back(monkeypatch, with_ids):
    def cut(request, choice):
        request.messages[-1]["content"] = "one, no: "
        ids = choice.token_ids[:3] + encode(", no: ")
        return with_ids and {"response_token_ids": ids, "response_loss_mask": [1] * 3 + [0] * 6}

    episode, text, trained, fed = run(monkeypatch, cut)
    assert (text, trained) == ("one, no: three<|end|>", "onethree<|end|>")
    assert fed == len(episode.sample.ids) - 1 + len(" two")


def test_a_reply_can_be_dropped_whole(monkeypatch):
    _, text, trained, _ = run(monkeypatch, lambda request, _: request.messages[-1].update(content=""))
    assert text == trained == "one two<|end|>"


def test_a_loss_mask_leaves_sampled_ids_untrained(monkeypatch):
    def mask(request, choice):
        request.messages.append({"role": "user", "content": "More."})
        return {"response_token_ids": choice.token_ids, "response_loss_mask": [1] * 3 + [0] * 5}

    episode, _, trained, _ = run(monkeypatch, mask)
    assert trained == "onethree<|end|>" and episode.turn_ids[0] == [*encode("one two"), tiny.EOS]


def test_a_step_that_times_out_ends_its_episode(monkeypatch):
    released = threading.Event()
    episode, text, _, _ = run(monkeypatch, lambda *_: released.wait(PATIENCE) and None, tool_timeout=0.5)
    released.set()
    assert text == "one two<|end|>"
    assert episode_metrics([episode]) == {"num_turns": 1, "scheduler/timeout_frequency": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda request, _: request.messages[0].update(content="Stay"), "changed the chat before the latest reply"),
        (lambda request, _: request.messages.append({"role": "assistant", "content": "So"}), "message of its own"),
        (lambda *_: {"response_token_ids": [9, 9], "response_loss_mask": [1, 1]}, "Only sampled ids can be trained"),
        (lambda *_: {"response_token_ids": [9, 9], "response_loss_mask": [0]}, "a 0 or a 1 for each"),
        (lambda *_: {"response_token_ids": [9999]}, "not all in the vocabulary"),
        (lambda *_: {"rollout_info": {}}, "Did you mean 'rollout_infos'"),
        (lambda *_: {"infer_request": None}, "must return a dict with 'infer_request'"),
        (lambda *_: 1 / 0, "Custom.step raised ZeroDivisionError"),
    ],
)
def test_what_cannot_be_honoured_is_refused(monkeypatch, change, message):
    with pytest.raises(TrunklineError, match=f"row Go: .*{message}"):
        run(monkeypatch, change)


def test_unusable_schedulers_are_refused_at_once():
    class Driver(MultiTurnScheduler):
        async def run(self, infer_request, request_config):
            pass

    for given, message in [(Driver, "defines `run`"), (MultiTurnScheduler, "define `step`"), ("tips", "not in")]:
        with pytest.raises(TrunklineError, match=message):
            environment_of(given, TurnOptions())
