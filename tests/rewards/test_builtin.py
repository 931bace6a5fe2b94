"""Worked values, the registry, and TRL's rewards beside TRL's own."""

import dataclasses
import functools
import inspect
import json
import math
import pickle
import subprocess
import sys

import jsonschema
import pytest
import trl.rewards

from trunkline import TrunklineError, rewards
from trunkline.compat import swift
from trunkline.compat.swift.plugins import as_reward
from trunkline.config.online import RewardOptions
from trunkline.rewards import shape
from trunkline.rewards.calling import Completion, Rewards
from trunkline.rewards.registry import NAMES, by_name, options_of
from trunkline.rewards.traits import row_check

PERSON = {
    "type": "object",
    "properties": {"age": {"$ref": "#/$defs/age"}, "born": {"format": "date"}},
    "required": ["age"],
    "$defs": {"age": {"type": "number"}},
}


def ids(*lengths):
    return [[1] * length for length in lengths]


def chats(*texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("<think>a</think>\n<answer>b</answer>", 1),
        ("<think></think><answer></answer>", 1),
        ("<think>a\nb</think><answer>b</answer><answer>c</answer>", 1),
        ("<think>a</think><answer>b</answer>\n", 0),
        (" <think>a</think><answer>b</answer>", 0),
        ("<think>a</think>so<answer>b</answer>", 0),
        ("<answer>b</answer>", 0),
    ],
)
def test_format(text, score):
    assert rewards.format([text, *chats(text)]) == [score, score]


def test_formats_see_reasoning_that_was_parsed_out():
    reply = [{"role": "assistant", "reasoning_content": "a", "content": "<answer>b</answer>"}]
    assert rewards.format([reply]) == rewards.think_format_reward([reply]) == [1]


def test_cosine_stays_level_past_its_length():
    scores = rewards.cosine(["1", "2", "2", "1", "1"], [*"1111", ""], ids(128, 128, 384, 1024, 1), cosine_max_len=512)
    assert scores == pytest.approx([0.926777, -0.426777, -0.073223, 0.5, None], abs=1e-6)


def test_repetition():
    scores = rewards.repetition(["a b c a b c a b c", *chats("Go go GO go stop"), "hi there", ""])
    assert scores == pytest.approx([-0.571429, -0.333333, 0, 0], abs=1e-6)
    assert rewards.repetition(["a a"], repetition_n_grams=1, repetition_max_penalty=-3) == [-1.5]


def test_soft_overlong_counts_tokens_and_not_turns():
    reward = by_name("soft_overlong", RewardOptions(soft_cache_length=128), 512)
    assert reward(completion_ids=ids(0, 384, 416, 512, 576)) == [0, 0, -0.25, -1, -1.5]
    assert reward(["a", "b"], response_token_ids=[ids(576), ids(400, 16)]) == [-1.5, -0.25]
    with pytest.raises(TrunklineError, match="completion_ids"):
        reward(["a"])


def test_exact_match():
    texts = [" Yes\n", "<think>No</think>Yes", "<answer>Yes</answer>", "yes", "<answer>No</answer><answer>Yes</answer>"]
    assert rewards.exact_match(texts, ["Yes"] * 5) == [1, 1, 1, 0, 0]
    assert rewards.exact_match(["", "7"], ["", 7]) == [None, 1]


def test_regex_searches_and_gives_up_on_endless_backtracking(monkeypatch):
    assert rewards.regex(["a 12 b", *chats("none")], regex_pattern=r"\d+") == [1, 0]
    monkeypatch.setattr(shape, "PATTERN_SECONDS", 0.05)
    assert math.isnan(rewards.regex(["a" * 100 + "!"], regex_pattern="^(a|aa)+$")[0])


SLOW, BAIT = "^(a|aa)+$", "a" * 80 + "!"
DIALECT = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "bait", "sound"),
    [
        ({"pattern": SLOW}, BAIT, "aa"),
        (DIALECT | {"pattern": SLOW, "items": {"$ref": "#"}}, [BAIT], ["aa"]),
        ({"propertyNames": {"pattern": SLOW}}, {BAIT: 1}, {"aa": 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {BAIT: 1}, {"aa": 1}),
        ({"unevaluatedProperties": False, "allOf": [{"patternProperties": {SLOW: {}}}]}, {BAIT: 1}, {"aa": 1}),
    ],
)
def test_a_schema_whose_pattern_backtracks_fails_that_completion_alone(schema, bait, sound, monkeypatch):
    monkeypatch.setattr(shape, "PATTERN_SECONDS", 0.05)
    failed, scored = rewards.json_schema([json.dumps(bait), json.dumps(sound)], json_schema=schema)
    assert math.isnan(failed) and scored == 1


@pytest.mark.parametrize("closed", ["additionalProperties", "unevaluatedProperties"])
def test_timed_patterns_agree_with_jsonschema(closed):
    patterns = {"^x": {"type": "integer"}, "y$": {"minimum": 2}, "^$": {"type": "null"}, r"\.": {"pattern": r"^\d+$"}}
    properties = {"same": {"$ref": "#/patternProperties/y$"}, "inner": {"$ref": "#"}, "pattern": {"type": "string"}}
    schema = {"patternProperties": patterns, "properties": properties, closed: False}
    values = [
        {key: value} for key in ("x1", "xy", "", "a.b", "ab", "same", "pattern") for value in (1, 2, "7", "z", None)
    ]
    values += [{"inner": value, "xx": 1} for value in values]
    expected = [float(jsonschema.Draft202012Validator(schema).is_valid(value)) for value in values]
    assert rewards.json_schema(list(map(json.dumps, values)), json_schema=schema) == expected
    assert set(expected) == {0, 1}


def test_data_that_looks_like_a_schema_is_compared_as_it_is():
    inner = DIALECT | {"patternProperties": {"a": {}}}
    assert rewards.json_schema([json.dumps(inner)], json_schema={"const": inner}) == [1]
    schema = {"properties": {"patternProperties": {"properties": {"a": {"type": "string"}}}}}
    replies = [json.dumps({"patternProperties": {"a": value}}) for value in (1, "one")]
    assert rewards.json_schema(replies, json_schema=schema) == [0, 1]


def test_json_schema():
    good = ['{"age": 3}', '```json\n{"age": 3}\n```', '<think>{}</think><answer>{"age": 3}</answer>']
    bad = ["{}", '{"age": "3"}', '{"age": NaN}', '{"age": "x", "age": 3}', 'Here: {"age": 3}', "[" * 100_000, ""]
    bad += ['{"age": 3, "born": "soon"}', '<think>{"age": 3}', '{"age": 3} {"age": 4}']
    assert rewards.json_schema(good + bad, json_schema=PERSON) == [1] * len(good) + [0] * len(bad)


@pytest.mark.parametrize("name", NAMES)
def test_each_name_gives_a_reward_that_pickles(name):
    options = RewardOptions(
        soft_cache_length=2, regex_pattern="a", json_schema="{}", judge_base_url="http://localhost/v1", judge_model="m"
    )
    reward = pickle.loads(pickle.dumps(by_name(name, options, 8)))
    needs_solution = "solution" in inspect.signature(reward).parameters
    assert reward.__name__ == name
    assert needs_solution == ("accuracy" in name or name in ("cosine", "exact_match"))
    assert not needs_solution or row_check(reward)({"solution": ""}) == "solution is empty"


def test_options_reach_the_reward():
    reward = by_name("cosine", RewardOptions(cosine_min_len_value_correct=3, cosine_max_len_value_correct=1), 8)
    assert reward(completions=["1"], solution=["1"], completion_ids=ids(4)) == [2]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("acuracy", {}, "Did you mean 'accuracy'"),
        ("soft_overlong", {}, "needs the option soft_cache_length"),
        ("soft_overlong", {"soft_cache_length": 8}, "under soft_max_length=8"),
        ("repetition", {"repetition_max_penalty": 1}, "repetition_max_penalty"),
        ("regex", {}, "needs the option regex_pattern"),
        ("regex", {"regex_pattern": "("}, "regex_pattern="),
        ("json_schema", {"json_schema": {"type": "text"}}, "not a JSON Schema"),
        ("json_schema", {"json_schema": {"items": {"$ref": "other.json"}}}, "refers to 'other.json'"),
        ("judge", {"judge_model": "m"}, "needs the option judge_base_url"),
    ],
)
def test_wrong_options_are_named(name, options, message):
    with pytest.raises(TrunklineError, match=message):
        by_name(name, RewardOptions(**options), 8)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("accuracy_reward", None),
        ("reasoning_accuracy_reward", None),
        ("think_format_reward", None),
        ("get_cosine_scaled_reward", [10]),
        ("get_cosine_scaled_reward", [10, -4, -3, 1, 5]),
        ("get_repetition_penalty_reward", []),
        ("get_repetition_penalty_reward", [2, -0.5]),
        ("get_soft_overlong_punishment", [10, 4]),
        ("get_soft_overlong_punishment", [10, 0]),
    ],
)
def test_beside_trl(name, arguments):
    texts = [r"\boxed{\frac{1}{3}}", r"<think>\boxed{2}</think> \boxed{0.5}", r"<think>\boxed{4}", "42", "a</think>b"]
    texts += [r"<think><think></think>The final answer is $7$", r"<think></think>\boxed{3 \text{ cm}}", ""]
    keywords = {
        "completions": chats(*texts),
        "solution": [r"$\frac{1}{3}$", "1/2", "5", "42", "Paris", "7", "#### 3", ""],
        "completion_ids": [[index % 3 for index in range(length)] for length in (0, 2, 5, 6, 7, 10, 11, 30)],
    }
    ours, theirs = (getattr(module, name) for module in (rewards, trl.rewards))
    if arguments is not None:
        ours, theirs = pickle.loads(pickle.dumps(ours(*arguments))), theirs(*arguments)
    our_log, their_log = {}, {}
    expected = theirs(**keywords, log_extra=their_log.__setitem__)
    assert ours(**keywords, log_extra=our_log.__setitem__) == pytest.approx(expected)
    assert (ours.__name__, our_log) == (theirs.__name__, their_log)


def test_importing_loads_nothing_heavy():
    heavy = {"torch", "sympy", "httpx", "jsonschema"}
    code = f"import sys, trunkline.rewards.registry; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("name", "options", "score"),
    [("cosine", {"cosine_max_len": 12}, 0.75), ("soft_overlong", {"soft_max_length": 8, "soft_cache_length": 4}, -0.5)],
)
def test_length_is_that_of_the_sampled_ids(name, options, score):
    episode = Completion("Q", "7", [0] * 50, {"solution": "7", "details": "x"}, "row 1", turn_ids=[[0] * 2, [0] * 4])
    orm = swift.orms[name](**options)
    own = functools.partial(getattr(rewards, name), **options)
    judged = Rewards([by_name(name, RewardOptions(**options), 99), orm, as_reward(orm), own])([episode])
    assert judged.table[:, 0].tolist() == pytest.approx([score] * 4)


def test_every_option_belongs_to_a_reward():
    taken = {option for name in NAMES for option in options_of(name)}
    assert taken == {field.name for field in dataclasses.fields(RewardOptions)} - {"reward_timeout"}


def test_a_judge_takes_only_its_own_options():
    with pytest.raises(TrunklineError, match="Judge has no option 'cosine_max_len'"):
        rewards.Judge(judge_base_url="http://localhost:1/v1", judge_model="m", cosine_max_len=8)
