import json
from itertools import count, islice
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow
import pytest

from tests.runs import sft
from trunkline.config.data import DataOptions
from trunkline.data.feed import Cursor, StreamFeed
from trunkline.data.rows import open_data, open_splits
from trunkline.errors import TrunklineError

ROWS = [{"text": f"row {at}"} for at in range(20)]


def texts(data):
    return [row.values["text"] for row in data]


def read(source, name="train_dataset", **options):
    return texts(open_data(source, DataOptions(**options), "sft", name))


def save(name, *words):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps({"text": word}) + "\n" for word in words))
    return name


@pytest.mark.parametrize(
    ("make", "streaming"),
    [
        (list, False),
        (pandas.DataFrame, False),
        (pyarrow.Table.from_pylist, False),
        (datasets.Dataset.from_list, False),
        (lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)), False),
        (lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(), True),
        (iter, True),
        (lambda rows: lambda: iter(rows), True),
    ],
)
def test_python_sources_give_the_same_rows_in_every_pass(make, streaming):
    data = open_data(make(ROWS), DataOptions(), "sft")
    assert next(iter(data)).where == "train_dataset, row 0"
    assert [row.values for row in data] == [row.values for row in data] == ROWS
    assert data.streaming == streaming


def test_a_frame_may_hold_gaps_and_arrays():
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    frame = pandas.DataFrame([{"text": "a"}, {"messages": np.array(chat)}])
    assert [row.values for row in open_data(frame, DataOptions(), "sft")] == [{"text": "a"}, {"messages": chat}]


@pytest.mark.parametrize("make", [list, pandas.DataFrame])
def test_indexed_rows_keep_their_objects(make):
    marker = object()
    rows = open_data(make([{**row, "extra": marker} for row in ROWS]), DataOptions(), "sft").indexed()
    assert (len(rows), texts(rows[3:5]), rows[-1].values) == (20, ["row 3", "row 4"], {**ROWS[-1], "extra": marker})


def test_a_generator_that_failed_fails_in_every_pass():
    data = open_data(({"text": str(1 / at)} for at in (1, 0)), DataOptions(), "sft")
    for _ in range(2):
        with pytest.raises(TrunklineError, match="row 1: .*ZeroDivisionError"):
            list(data)


def test_an_endless_stream_of_bad_rows_stops():
    with pytest.raises(TrunklineError, match="consecutive rows were skipped"):
        read(({"x": at} for at in count()), skip_bad_rows=True)


def test_a_folder_gives_the_wanted_split_in_order():
    (
        save("d/train-10.jsonl", "c"),
        save("d/train-2.jsonl", "b"),
        save("d/test.jsonl", "t"),
        save("d/.old/train.json", "x"),
    )
    assert read("d") == read("d/train*") == ["b", "c"]
    assert read("d", "eval_dataset") == read("d", dataset_train_split="test") == ["t"]
    with pytest.raises(TrunklineError, match="no 'other' split.*'train', 'test'"):
        read("d", dataset_split="other")


def test_a_folder_saved_by_datasets():
    parts = {"train": ROWS[:2], "test": ROWS[2:]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}).save_to_disk("d")
    assert read("d") == ["row 0", "row 1"]


def test_sources_mix_and_take_counts():
    first, second = save("a.jsonl", "a", "b", "c"), Path(save("b.jsonl", "x", "y"))
    assert read([first, second]) == list("abcxy")
    assert read([first, second], max_rows=3) == list("axb")
    assert read(["a.jsonl#2", "b.jsonl#3"]) == list("abxyx")


def test_hub_names_carry_subset_split_and_streaming(monkeypatch):
    calls = []

    def load(name, subset, *, split, streaming):
        calls.append((name, subset, split, streaming))
        rows = datasets.Dataset.from_list([{"text": f"{subset} {split}"}])
        return rows if split else {"train": None, "validation": rows}

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert read("hf::owner/set:a/b#2") == ["a train", "b train"]
    assert read("owner/set", dataset_config="c", dataset_split="train[:5]", dataset_streaming=True) == ["c train[:5]"]
    assert calls[-1] == ("owner/set", "c", "train[:5]", True)
    assert read("owner/set", "eval_dataset", dataset_config="c") == ["c None"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("trian.jsonl", "no file trian.jsonl. Did you mean 'train.jsonl'"),
        ("*.csv", "No file matches"),
        ("ms::owner/set", "ModelScope"),
        (["What is two and two"], "give a row as"),
        ({"text": ["a"]}, "is a mapping"),
        ([], "has no rows"),
        (None, "is NoneType"),
        ([3], "row 0: a row must be an object"),
    ],
)
def test_what_is_no_source_is_named(source, message):
    save("train.jsonl", "a")
    with pytest.raises(TrunklineError, match=message):
        read(source)


def split(source, evaluation=None, **options):
    return open_splits(source, evaluation, DataOptions(**options), "sft")


@pytest.mark.parametrize(("fraction", "held"), [(0.001, 1), (0.25, 5), (0.999, 19)])
def test_a_hold_out_is_exact_and_ignores_the_order(fraction, held):
    train, sets = split(ROWS, eval_fraction=fraction)
    assert len(texts(sets["eval"])) == held == sum(sets["eval"].layouts.values())
    assert sorted(texts(train) + texts(sets["eval"])) == sorted(row["text"] for row in ROWS)
    assert set(texts(split(ROWS[::-1], split_dataset_ratio=fraction)[1]["eval"])) == set(texts(sets["eval"]))


def test_equal_rows_stay_on_one_side_and_bad_rows_count_once():
    rows = [{**row, "id": at} for at, row in enumerate(ROWS + ROWS[:10] * 2)] + [{}]
    train, sets = split(rows, eval_fraction=0.25, skip_bad_rows=True)
    assert len(texts(sets["eval"])) == 10
    assert not set(texts(train)) & set(texts(sets["eval"]))
    assert (train.skipped, sets["eval"].skipped) == (1, 0)


def test_an_endless_stream_has_a_finite_hold_out():
    train, sets = split(({"text": str(at % 11_000)} for at in count()), eval_fraction=0.01)
    held = texts(sets["eval"].indexed())
    assert len(held) == 100
    assert not set(held) & set(texts(islice(train, 13_000)))


def shuffled():
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset().shuffle(seed=0, buffer_size=20)


@pytest.mark.parametrize("source", [shuffled, lambda: [shuffled(), iter([{"text": "more"}])]])
def test_a_shuffled_stream_changes_its_order_and_keeps_its_hold_out(source):
    train, sets = split(source(), eval_fraction=0.25)
    held, epochs = texts(sets["eval"]), [texts(train.in_epoch(epoch)) for epoch in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    assert texts(sets["eval"]) == held and not set(held) & set(epochs[0])


def test_a_shuffled_stream_resumes_exactly_whatever_is_evaluated_between():
    (train, sets), (again, _) = (split(shuffled(), eval_fraction=0.25) for _ in range(2))
    unbroken, resumed, steps = StreamFeed(train.in_epoch), StreamFeed(again.in_epoch), []
    for _ in range(9):
        steps.append(texts(unbroken.take(5)))
        list(sets["eval"])
    resumed.cursor = Cursor(1, 5)
    assert [texts(resumed.take(5)) for _ in range(5)] == steps[4:]


@pytest.mark.parametrize("packing", [False, True])
def test_training_tells_a_stream_its_epoch(packing):
    class Stream:
        def set_epoch(self, epoch):
            epochs.append(epoch)

        def __iter__(self):
            return iter(ROWS[:2])

    epochs = []
    sft(Stream(), max_steps=3, packing=packing, max_length=32).train()
    assert sorted(set(epochs)) == [0, 1, 2]


def test_the_files_of_a_folder_that_are_not_read_are_named(said):
    save("data/a.jsonl", "a")
    for name in ("b.xls", "d.jsonl.zst", "e.zip", "README.md"):
        Path("data", name).touch()
    assert read("data") == ["a"]
    assert "not reading 'b.xls', 'd.jsonl.zst', 'e.zip'. " in said()


def test_the_limit_spares_evaluation_sets():
    train, sets = split(ROWS, {"a": ROWS, "b": ROWS[:5]}, max_rows=2)
    assert (len(texts(train)), {name: len(texts(data)) for name, data in sets.items()}) == (
        2,
        {"eval_a": 20, "eval_b": 5},
    )


def test_hold_outs_that_cannot_be_made():
    with pytest.raises(TrunklineError, match="both given"):
        split(ROWS, ROWS, eval_fraction=0.1)
    with pytest.raises(TrunklineError, match="needs two"):
        split(ROWS[:1], eval_fraction=0.1)
