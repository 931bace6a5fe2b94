"""Tests that the right column becomes the gold answer, and that no part of a reply is lost."""

import pytest

from tests.data.layout_rows import A, Q, read, read_as_table, turn
from trunkline.config.data import DataOptions
from trunkline.data.rows import open_data
from trunkline.errors import TrunklineError
from trunkline.rewards import accuracy

PROOF = "Every prime above 2 is odd, so the sum is even. The only case left is the one of lemma 7."
BOXED = "Only one prime is even, and so the answer is \\boxed{2}."

GOLDS = {
    "OlympiadBench": {"question": "q", "solution": [PROOF], "final_answer": ["2"], "context": None, "image_1": None},
    "OlympiadBench, with a prompt": {"prompt": [Q], "solution": [PROOF], "final_answer": ["2"]},
    "DeepScaleR": {"problem": "q", "answer": "2", "solution": PROOF},
    "DeepScaleR, with no working": {"problem": "q", "answer": "2", "solution": ""},
    "OpenR1-Math": {"problem": "q", "solution": PROOF, "answer": "2", "generations": [PROOF], "messages": [Q, A]},
    "OpenMathInstruct": {"problem": "q", "response": PROOF, "expected_answer": "2"},
    "NuminaMath": {"problem": "q", "solution": BOXED, "answer": "notfound"},
    "MATH": {"problem": "q", "level": "Level 1", "type": "Algebra", "solution": BOXED},
    "GSM8K": {"question": "q", "answer": "1 + 1 is 2, not 7.\n#### 2"},
    "a worked answer": {"question": "q", "answer": PROOF, "final_answer": 2},
    "a short solution": {"question": "q", "answer": PROOF, "solution": "2"},
    "PubMedQA": {"question": "q", "long_answer": PROOF, "final_decision": "2"},
    "TriviaQA": {"question": "q", "answer": {"aliases": ["two"], "value": "2"}},
    "DROP": {"passage": PROOF, "question": "q", "answers_spans": {"spans": ["2"], "types": ["number"]}},
    "Tulu": {"messages": [Q], "ground_truth": "2"},
    "verl": {
        "data_source": "sums",
        "prompt": [Q],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "2"},
        "extra_info": {"index": 0, "question": "q", "answer": PROOF},
    },
    "Bedrock": {"messages": [Q], "reference_answer": "2"},
    "Bedrock, with steps": {"messages": [Q], "reference_answer": {"solution": "2", "steps": [PROOF]}},
}


@pytest.mark.parametrize("name", GOLDS)
def test_accuracy_gets_the_short_answer(name, tmp_path):
    for (row,) in (read(GOLDS[name], "prompt"), read_as_table(tmp_path, GOLDS[name], "prompt")):
        assert accuracy(["2", "7"], [row["solution"]] * 2) == [1, 0]


def test_the_rewards_keep_the_working_and_the_other_columns():
    (row,) = read(GOLDS["DeepScaleR"], "prompt")
    assert (row["solution"], row["worked_solution"], row["answer"]) == ("2", PROOF, "2")
    assert read(GOLDS["verl"], "prompt") == [GOLDS["verl"] | {"solution": "2"}]
    assert read(GOLDS["DeepScaleR"], "prompt", columns="solution=solution")[0]["solution"] == PROOF


def test_a_final_answer_in_parts_and_one_that_is_an_interval(tmp_path):
    assert read({"question": "q", "solution": PROOF, "final_answer": ["1", "2"]}, "prompt")[0]["solution"] == "1, 2"
    assert read_as_table(tmp_path, {"question": "q", "final_answer": "[0, 1]"}, "prompt")[0]["solution"] == "[0, 1]"


def test_a_reward_written_for_trl_gets_its_solution(said):
    row = {"prompt": [Q], "solution": BOXED, "answer": "2", "final_answer": "2"}
    assert read(row, "prompt") == [row]
    assert not said()
    row = {"prompt": [Q], "solution": PROOF, "answer": "2"}
    assert read(row, "prompt") == [row]
    assert "--columns answer=solution" in said()


@pytest.mark.parametrize(
    ("query", "name", "target"),
    [
        ("question", "answers", "response"),
        ("instruction", "output", "response"),
        ("prompt", "completion", "completion"),
    ],
)
def test_a_list_of_replies_is_refused_until_a_flag_chooses(query, name, target):
    row = {query: "q" if query != "prompt" else [Q], name: ["one", "two"]}
    with pytest.raises(TrunklineError, match=rf"list of 2 replies.*{name}\.0={target}.*{name}\.\*={target}"):
        read(row)
    assert read(row, columns=f"{name}.0={target}")[0]["completion"] == [turn("assistant", "one")]
    assert read(row, columns=f"{name}.*={target}")[0]["completion"] == [turn("assistant", "one\ntwo")]


def test_squads_accepted_answers_give_the_first_and_say_so():
    data = open_data(
        [{"question": "q", "answers": {"text": ["a", "an a"], "answer_start": [3, 0]}}], DataOptions(), "sft"
    )
    assert [row.values["completion"] for row in data] == [[A]]
    assert list(data.layouts) == ["question and answers, the first of the accepted answers"]
    with pytest.raises(TrunklineError, match="'answers' is empty"):
        read({"question": "q", "answers": {"text": [], "answer_start": []}})


def test_a_reply_that_is_an_object_names_the_flag():
    with pytest.raises(TrunklineError, match=r"--columns output\.FIELD=response"):
        read({"input": "q", "output": {"verdict": "a", "why": PROOF}})
