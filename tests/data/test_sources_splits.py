"""Checks that test rows are never trained on, and that a requested split is either read or reported missing."""

import json
from pathlib import Path

import pytest

from trunkline.config.data import DataOptions
from trunkline.data.rows import open_data
from trunkline.errors import TrunklineError

HELD_OUT = (
    "testset TestSet test_set tests testdata testing test2 gsm8k_test gsm8ktest myTest QATest test-00000-of-00001 val "
    "valset valid validation_data dev devset devtest eval evalset evaluation holdout held-out Testdaten 测试集 "
    "train_data_test test/part-0 test/like_train training_data/test testset/a"
)
OTHERS = "latest contest attest protest testimony interval value medieval retrieval device invalid constraint"


def save(*names):
    """Writes files that each have one row, which holds the file's name."""
    for name in names:
        Path(f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        Path(f"{name}.jsonl").write_text(json.dumps({"text": name}))


def read(source, name="train_dataset", **options):
    return [row.values["text"] for row in open_data(source, DataOptions(**options), "sft", name)]


@pytest.mark.parametrize("name", HELD_OUT.split())
@pytest.mark.parametrize("trained", ["d/data", "d/trainset"])
def test_a_held_out_file_is_only_evaluated_on(name, trained, said):
    save(trained, f"d/{name}")
    assert read("d") == read("d/**/*.jsonl") == [trained]
    assert f"and not '{name}.jsonl'" in said()
    assert read("d", "eval_dataset") == [f"d/{name}"]
    assert len(read("d", dataset_split="all")) == 2


def test_a_word_that_only_contains_a_splits_name_is_no_split(said):
    names = sorted(f"d/{name}" for name in OTHERS.split())
    save(*names)
    assert read("d") == read("d/*") == names
    assert not said()


def test_a_file_that_is_left_out_of_a_train_folder_is_a_warning(caplog):
    save("d/train/docs", "d/train/unit_tests")
    assert read("d") == ["d/train/docs"]
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_pattern_gives_what_it_spells_out():
    save("tests/train", "tests/extra", "tests/test_a", "tests/unit_test_train", "tests/unit_test_val")
    assert read("tests/*.jsonl") == ["tests/extra", "tests/train", "tests/unit_test_train"]
    assert read("tests/test*") == read("tests/*.jsonl", dataset_split="test") == ["tests/test_a"]
    assert read("tests/unit_test_*") == ["tests/unit_test_train"]
    assert read("tests", dataset_split="test+validation") == ["tests/test_a", "tests/unit_test_val"]


def test_a_pattern_that_the_shell_expanded_is_refused():
    save("d/test", "d/train")
    with pytest.raises(TrunklineError, match="lists 'd/test.jsonl'.*dataset_split=all"):
        read(["d/test.jsonl", "d/train.jsonl"])
    assert read(["d/test.jsonl", "d/train.jsonl"], dataset_split="all") == ["d/test", "d/train"]
    assert read("d/test.jsonl") == ["d/test"]


@pytest.mark.parametrize("split", ["test", "train[:1]", "train_sft"])
def test_a_file_refuses_a_split_that_it_does_not_have(split):
    save("data", "d/data")
    for source in ("data.jsonl", "d", "d/*"):
        with pytest.raises(TrunklineError, match="has no .* split.*dataset_split"):
            read(source, dataset_split=split)


def test_a_file_is_the_split_that_its_name_or_the_default_says():
    save("data", "valid", "d/train_sft", "d/test_sft")
    assert read("data.jsonl", dataset_split="train") == read("data.jsonl", "eval_dataset", dataset_test_split="test")
    assert read("valid.jsonl", dataset_split="validation") == ["valid"]
    assert read(["d", "data.jsonl"], dataset_split="train_sft") == ["d/train_sft", "data"]
    with pytest.raises(TrunklineError, match="no 'validation' split.*dataset_test_split"):
        read("data.jsonl", "eval_dataset", dataset_test_split="validation")


def test_a_split_column_selects_the_rows(said):
    Path("training_data.csv").write_text("text,Split\na,train\nb,Test\nc,\nd,val\ne,train\n")
    assert read("training_data.csv") == ["a", "c", "e"]
    assert "leaving out 2 rows of other splits, the first at training_data.csv, line 3" in said()
    assert read("training_data.csv", dataset_split="validation") == ["d"]
    assert read("training_data.csv", "eval_dataset", dataset_test_split="test") == ["b"]
    assert read("training_data.csv", dataset_split="all") == list("abcde")
    Path("one.csv").write_text("text,split\na,test\n")
    assert read("one.csv") == ["a"] and "each of its rows is marked as held-out data" in said()
    Path("subsets.csv").write_text("text,subset\na,train\nb,test\nc,algebra\n")
    assert read("subsets.csv") == ["a", "c"]
    Path("topics.csv").write_text("text,split\na,algebra\nb,test_ood\n")
    assert read("topics.csv", dataset_split="train") == read("topics.csv", dataset_split="algebra") == ["a"]


def test_the_lists_of_a_json_object_are_splits():
    Path("a.json").write_text(json.dumps({"trainset": ["a"], "dev": ["b"], "test_data": ["c"]}))
    assert (read("a.json"), read("a.json", dataset_split="dev"), read("a.json", "eval_dataset")) == (
        ["a"],
        ["b"],
        ["c"],
    )
    Path("a.json").write_text(json.dumps({"test": [{"text": "c"}]}))
    with pytest.raises(TrunklineError, match="no 'train' split"):
        read("a.json")
