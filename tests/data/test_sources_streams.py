"""Compares streams of `datasets` with the rows that the library itself gives in one undisturbed pass."""

import subprocess
import sys
from itertools import islice

import datasets
import pytest

from trunkline.config.data import DataOptions
from trunkline.data.rows import open_data

ROWS = [{"prompt": str(number), "number": number} for number in range(12)]


def stream(rows=ROWS):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(3)


def opened(data):
    return open_data(data, DataOptions(), "prompt", "rows")


def numbers(rows):
    return [row.values["number"] for row in rows]


def test_an_evaluation_in_mid_epoch_costs_the_training_stream_no_rows():
    small = stream().take(10)
    train, held_out = iter(opened(small.skip(4))), opened(small.take(4))
    first = numbers(islice(train, 2))
    assert numbers(held_out) == [0, 1, 2, 3]
    assert first + numbers(train) == [4, 5, 6, 7, 8, 9]


def test_rows_that_take_holds_out_of_a_shuffled_stream_are_trained_on_in_no_epoch():
    shuffled = stream().shuffle(seed=1, buffer_size=3)
    held_out, train = numbers(opened(shuffled.take(3))), opened(shuffled.skip(3))
    for epoch in range(4):
        assert sorted(held_out + numbers(train.in_epoch(epoch))) == list(range(12))


def test_rows_that_are_skipped_before_a_concatenation_are_trained_on_in_no_epoch():
    train = opened(datasets.concatenate_datasets([stream().skip(9), stream().skip(6)]))
    for epoch in range(3):
        assert sorted(numbers(train.in_epoch(epoch))) == [6, 7, 8, 9, 9, 10, 10, 11, 11]


def test_a_stream_that_is_shuffled_after_its_cut_has_a_new_order_in_each_epoch():
    stock = stream().skip(3).shuffle(seed=1, buffer_size=3)
    ours = numbers(opened(stock).in_epoch(1))
    stock.set_epoch(0)
    assert ours != [row["number"] for row in stock] and sorted(ours) == list(range(3, 12))


@pytest.mark.parametrize("kind", ["pandas", "arrow", "numpy", "torch"])
@pytest.mark.parametrize("make", [stream, datasets.Dataset.from_list])
def test_a_formatted_data_set_gives_its_rows(make, kind):
    chats = [{"prompt": [{"role": "user", "content": row["prompt"]}], "number": row["number"]} for row in ROWS]
    rows = list(opened(make(chats).with_format(kind)))
    assert [row.values["prompt"] for row in rows] == [chat["prompt"] for chat in chats]
    assert numbers(rows) == list(range(12))


@pytest.mark.slow
def test_a_program_that_ends_in_mid_stream_prints_no_traceback():
    datasets.Dataset.from_list(ROWS).to_parquet("rows.parquet", batch_size=2)
    program = """
import datasets
from trunkline.config.data import DataOptions
from trunkline.data.rows import open_data
stream = datasets.load_dataset("parquet", data_files="rows.parquet", streaming=True, cache_dir="cache")["train"]
datasets.left_open = iter(open_data(stream, DataOptions(), "prompt"))
print(next(datasets.left_open).values["prompt"])
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert ended.stdout == "0\n" and "Exception ignored" not in ended.stderr
