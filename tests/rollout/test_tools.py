"""TRL's tools and environment objects."""

import asyncio
import sys
import threading
from dataclasses import replace
from functools import partial

import pytest

from tests.rollout.stage import PATIENCE, Stage, add, call, observations, script
from trunkline import TrunklineError
from trunkline.config.online import TurnOptions
from trunkline.data.prompts import PromptEncoder
from trunkline.data.supervised import cut_chat
from trunkline.rollout.environments import Environments
from trunkline.rollout.episodes import episode_metrics


class Counter:
    def reset(self, start, **_):
        self.value = start
        return f" It is {start}."

    def bump(self) -> int:
        """Adds one."""
        self.value += 1
        return self.value

    def get_reward(self):
        return self.value


class Quiet:
    async def reset(self):
        pass

    def hum(self):
        """Hums."""


def test_rewards_see_the_calls_and_their_results(monkeypatch):
    stage = Stage(tools=[add])
    script(monkeypatch, ["Let me see." + call("add", a=1, b=2) + call("add", a=3, b=4), "3 and 7"])
    template = stage.renderer.tokenizer.chat_template
    [episode] = stage.run("Sums?")
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": a + 1}}} for a in (1, 3)]
    assert episode.reply == [
        {"role": "assistant", "content": "Let me see.", "tool_calls": calls},
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "tool", "name": "add", "content": "7"},
        {"role": "assistant", "content": "3 and 7"},
    ]
    assert stage.renderer.tokenizer.chat_template == template


def test_every_failure_is_an_observation_and_is_counted(monkeypatch):
    released = threading.Event()

    def fail(how: str):
        """Fails.

        Args:
            how: How.
        """
        return {"zero": lambda: 1 / 0, "exit": sys.exit, "next": partial(next, iter(())), "hang": released.wait}[how]()

    async def stall():
        """Stalls."""
        await asyncio.Event().wait()

    cases = {
        call("fail", how="zero"): "division by zero",
        call("fail", how="exit"): "SystemExit",
        call("fail", how="next"): "StopIteration",
        call("fail", how="hang"): "Timed out after 0.5 seconds",
        call("stall"): "Timed out after 0.5 seconds",
        call("add", a=1): "missing 1 required",
        call("subtract"): "no tool 'subtract'",
        '<tool_call>\n{"name": "add", "argu': "malformed",
        call("add", a=1, b=2): "3",
    }
    stage = Stage(tools=[add, fail, stall], tool_timeout=0.5)
    script(monkeypatch, {f"Case {at}": [text, "ok"] for at, text in enumerate(cases)})
    episodes = stage.run(*(f"Case {at}" for at in range(len(cases))))
    released.set()
    for episode, expected in zip(episodes, cases.values(), strict=True):
        assert expected in observations(episode)[0] and episode.reply[-1]["content"] == "ok"
    assert episode_metrics(episodes) == {
        "num_turns": 2,
        "tools/call_frequency": 1,
        "tools/failure_frequency": 8 / 9,
        "tools/timeout_frequency": 2 / 9,
    }


@pytest.mark.parametrize(
    ("result", "expected"),
    [([1, 2], ["[1, 2]"]), ([{"type": "text", "text": "a"}] * 2, ["aa"]), ("\ud800", ["?"]), ("x" * 10**7, [])],
    ids=["list", "blocks", "surrogate", "huge"],
)
def test_results_become_text(monkeypatch, result, expected):
    def fetch():
        """Fetches."""
        return result

    stage = Stage(tools=[fetch])
    script(monkeypatch, [call("fetch"), "ok"])
    assert observations(stage.run("Go")[0]) == expected


def test_calls_run_together_up_to_the_bound(monkeypatch):
    pair, inside, most = threading.Barrier(2), [], []

    def meet():
        """Meets."""
        inside.append(1)
        pair.wait(PATIENCE)
        most.append(len(inside))
        pair.wait(PATIENCE)
        inside.pop()

    stage = Stage(tools=[meet], max_concurrent_tool_calls=2)
    script(monkeypatch, [call("meet"), "ok"])
    assert episode_metrics(stage.run("Go", count=6))["tools/failure_frequency"] == 0
    assert most == [2] * 6


def test_tools_can_stay_on_the_training_thread(monkeypatch):
    def where():
        """Tells."""
        return threading.get_ident()

    stage = Stage(tools=[where], max_concurrent_tool_calls=0)
    script(monkeypatch, [call("where"), "ok"])
    assert [observations(one) for one in stage.run("Go", count=2)] == [[str(threading.get_ident())]] * 2


def test_each_episode_has_its_own_object_which_later_rollouts_reuse(monkeypatch):
    stage = Stage(factory=Counter)
    script(monkeypatch, [call("bump") + call("bump"), "ok"])
    first = stage.run(stage.prompt("Count.", start=10), stage.prompt("Count.", start=20), count=2)
    assert [(one.reward, observations(one)) for one in first] == [(12, ["11", "12"])] * 2 + [(22, ["21", "22"])] * 2
    assert first[2].prompt == [{"role": "user", "content": "Count. It is 20."}]
    assert first[2].sample.ids.tolist() == [*stage.prompt("Count. It is 20.").ids, *first[2].ids]
    objects = {one.environment for one in first}
    second = stage.run(stage.prompt("Count.", start=0), count=4)
    assert len(objects) == 4 and {one.environment for one in second} == objects
    assert stage.environments.reward_name == "Counter"


def test_a_cut_prompt_stays_cut_after_reset(monkeypatch):
    stage = Stage(factory=Counter)
    script(monkeypatch, ["ok"])
    prompt = stage.prompt("Count. " * 30, start=4)
    limit = len(prompt.ids) - 100
    cut = cut_chat(prompt.content, limit, partial(stage.renderer.prompt, tools=prompt.tools))
    encoder = PromptEncoder(stage.renderer, 1, None, max_length=limit, strategy="left")
    stage.runner = replace(stage.runner, encoder=encoder)
    [episode] = stage.run(replace(prompt, ids=tuple(cut)))
    assert episode.sample.targets[0] <= limit and "It is 4." in stage.renderer.text(episode.sample.ids)


def test_an_object_with_a_call_still_running_is_not_reused(monkeypatch):
    released = threading.Event()

    class Stuck(Counter):
        def bump(self):
            """Hangs."""
            released.wait(PATIENCE)

    stage = Stage(factory=Stuck, tool_timeout=0.5)
    script(monkeypatch, [call("bump"), "ok"])
    first, second = (stage.run(stage.prompt("Count.", start=0))[0] for _ in range(2))
    released.set()
    assert first.counts["timeouts"] == 1 and first.environment is not second.environment


def test_a_column_picks_the_environment_and_its_tools(monkeypatch):
    stage = Stage(tools=[add], factory={"count": Counter, "quiet": Quiet})
    script(monkeypatch, [call("bump"), "ok"])
    counted, quiet = stage.run(*(stage.prompt("Go", environment=name, start=1) for name in ("count", "quiet")))
    assert (counted.reward, quiet.reward, quiet.counts["failures"]) == (2, None, 1)
    for episode, expected in [(counted, ["add", "bump"]), (quiet, ["add", "hum"])]:
        shown = stage.renderer.text(episode.sample.ids[: episode.sample.targets[0]])
        assert [name for name in ("add", "bump", "hum") if f'"{name}"' in shown] == expected
    with pytest.raises(TrunklineError, match=r"row Go: .*'quite'.*Did you mean 'quiet'"):
        stage.run(stage.prompt("Go", environment="quite"))


def test_a_fault_in_the_environment_stops_the_run_and_names_the_row(monkeypatch):
    class Wordy(Counter):
        def get_reward(self):
            return "good"

    stage = Stage(factory=Wordy)
    script(monkeypatch, ["ok"])
    with pytest.raises(TrunklineError, match=r"row Go: Wordy.reset needs start"):
        stage.run("Go")
    with pytest.raises(TrunklineError, match=r"row Go: Wordy.get_reward must return a finite number"):
        stage.run(stage.prompt("Go", start=0))
    with pytest.raises(TrunklineError, match=r"row Go: a prompt of 3330 tokens is over"):
        stage.run(stage.prompt("Go", start="9" * 3000))
    with pytest.raises(TrunklineError, match=r"row Go: .*need a chat"):
        stage.run(replace(stage.prompt("Go"), content="Go"))


def undocumented(a: int):
    return a


def untyped(a):
    """Echoes.

    Args:
        a: One.
    """


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tools": [undocumented]}, "'undocumented' cannot be described"),
        ({"tools": [untyped]}, "'untyped' cannot be described"),
        ({"tools": [add, add]}, "Two tools are named 'add'"),
        ({"tools": [Counter().bump], "environment_factory": Counter}, "Two tools are named 'bump'"),
        ({"tools": [{"name": "add"}]}, "must be a named function"),
        ({"tools": add}, "must be a list"),
        ({"environment_factory": object}, "needs a method `reset"),
        ({"environment_factory": Counter()}, "must be a class or a function"),
        ({"tools": [add], "custom": object}, "cannot be used with tools"),
    ],
)
def test_mistakes_show_before_any_model_exists(given, message):
    with pytest.raises(TrunklineError, match=message):
        Environments(TurnOptions(), **given)
