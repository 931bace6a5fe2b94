"""Tests reading the objects and files of pandas and `datasets`."""

import json
from pathlib import Path

import datasets
import pandas
import pytest

from trunkline.config.data import DataOptions
from trunkline.data.rows import open_data
from trunkline.errors import TrunklineError

CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def read(source, kind="sft", **options):
    return [row.values for row in open_data(source, DataOptions(**options), kind)]


@pytest.mark.parametrize("orient", [None, "split", "index", "records", "table"])
@pytest.mark.parametrize("index", [[0, 1], ["x", "y"]])
def test_a_frame_comes_back_in_any_orient(orient, index):
    pandas.DataFrame({"prompt": ["a", "b"], "completion": ["c", "d"]}, index).to_json("a.json", orient=orient)
    assert [(row["prompt"], row["completion"]) for row in read("a.json")] == [("a", "c"), ("b", "d")]


def test_one_row_of_messages_is_no_frame():
    Path("a.json").write_text(json.dumps({"prompt": CHAT[0], "completion": CHAT[1]}))
    assert read("a.json") == [{"prompt": CHAT[:1], "completion": CHAT[1:]}]


@pytest.mark.parametrize(("answers", "trained"), [([1, 2, None], ["1", "2"]), ([1.0, 2.5, None], ["1.0", "2.5"])])
def test_a_missing_value_leaves_integers_as_they_were(answers, trained):
    frame = pandas.DataFrame({"question": list("abc"), "answer": answers})
    frame.to_json("a.json")
    for source in (frame, "a.json"):
        assert [row["completion"][0]["content"] for row in read(source, skip_bad_rows=True)] == trained


@pytest.mark.parametrize("row", [{"messages": CHAT}, {"input_ids": [1, 20]}])
def test_lists_that_to_csv_printed_name_the_remedy(row):
    datasets.Dataset.from_list([row]).to_csv("a.csv")
    with pytest.raises(TrunklineError, match="a.csv, line 2: .*NumPy.*to_json"):
        read("a.csv")
