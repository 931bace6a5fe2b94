"""Tests `shuffle_dataset` on a stream."""

import datasets
import pytest

from tests import runs
from trunkline.data import feed
from trunkline.data.feed import Cursor, StreamFeed

ROWS = [{"prompt": f"Row {number}", "number": number} for number in range(12)]


def numbers(seed):
    return StreamFeed(lambda epoch: iter(range(50)), tokens=lambda number: bytes([number]), seed=seed)


@pytest.mark.parametrize("buffer", [7, 1000])
def test_each_epoch_has_every_row_in_an_order_of_its_own_and_a_resume_is_exact(buffer, monkeypatch):
    monkeypatch.setattr(feed, "SHUFFLE_BUFFER", buffer)
    unbroken, resumed = numbers(0), numbers(0)
    first, start = unbroken.take(50), unbroken.take(20)
    resumed.cursor = unbroken.cursor
    rest = unbroken.take(50)
    assert resumed.take(50) == rest and first != start + rest and first != numbers(1).take(50)
    assert sorted(first) == sorted(start + rest) == list(range(50)) != first


def test_an_epoch_that_began_in_order_ends_so():
    plain, resumed = numbers(None), numbers(0)
    plain.take(20)
    resumed.cursor = Cursor(0, 20, plain.cursor.checksum)
    assert resumed.take(50) == list(range(20, 50)) and resumed.take(50) == list(feed.shuffled(iter(range(50)), 0, 1))


def test_grpo_shuffles_a_stream_unless_told_not_to(said):
    def order(**options):
        stream, recorder = datasets.Dataset.from_list(ROWS).to_iterable_dataset(), runs.Recorder()
        runs.grpo(rewards=recorder, rows=stream, prompts_per_step=12, max_steps=1, **options).train()
        return list(dict.fromkeys(recorder.calls[0]["number"]))

    mixed = order(output_dir="mixed", data_seed=3)
    assert order(shuffle_dataset=False) == sorted(mixed) == list(range(12)) != mixed
    assert "data_seed" not in (text := said()) and "shuffle_dataset" not in text


@pytest.mark.parametrize("packing", [{}, {"packing": True, "packing_strategy": "wrapped", "max_length": 16}])
def test_sft_shuffles_a_stream_if_asked(packing, said):
    def tokens(**options):
        trainer = runs.sft(lambda: ({"text": row["prompt"]} for row in ROWS), **packing, **options)
        return [int(token) for example in trainer._method.feed.take(99) for one in example for token in one.ids]

    plain, mixed = tokens(), tokens(shuffle_dataset=True)
    assert plain != mixed and sorted(plain) == sorted(mixed) and "no effect" not in said()
