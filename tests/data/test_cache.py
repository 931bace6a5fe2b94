import json
import multiprocessing
import os
from functools import wraps
from pathlib import Path

import pytest
import torch
from tokenizers import normalizers

from tests import tiny
from tests.runs import first_gradient, sft
from trunkline.cli.main import main
from trunkline.data import supervised
from trunkline.data.cache import TokenCache

ROWS = [
    {"messages": [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "A" * 40 * n}]}
    for n in range(1, 6)
]


@pytest.fixture
def encoded(monkeypatch):
    """Records the rows that are tokenised."""
    seen, encode = [], supervised.encode
    monkeypatch.setattr(
        supervised, "encode", wraps(encode)(lambda row, **rest: seen.append(row) or encode(row, **rest))
    )
    return seen


def snapshot():
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("cache").glob("tokens/*/*")}


def uncached(*arguments, **options):
    return first_gradient(sft(*arguments, **options, token_cache_dir="empty"))


def test_128_then_256_then_128(encoded, said):
    first = sft(ROWS, max_length=128)
    before = snapshot()
    second = sft(ROWS, max_length=256)
    after = snapshot()
    third = sft(ROWS, max_length=128)
    assert before.items() < after.items() and snapshot() == after and len(encoded) == 2 * len(ROWS)
    assert said().count("3 cut to max_length=128") == 2
    gradients = [first_gradient(trainer) for trainer in (first, second, third)]
    assert torch.equal(gradients[0], gradients[2]) and not torch.equal(gradients[0], gradients[1])


def _build(max_length):
    sft(ROWS * 200, max_length=max_length)


def test_concurrent_processes_share_one_entry(encoded):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(_build, [128, 256, 128], chunksize=1)
    assert sorted(entry.about["max_length"] for entry in TokenCache().entries()) == [128, 256]
    _build(128)
    assert not encoded


def test_an_edit_that_keeps_size_and_mtime_is_seen_and_a_move_is_not(encoded, said):
    path = Path("rows.jsonl")
    path.write_text(json.dumps({"text": "Rain is wet"}))
    sft(path, max_length=8)
    times = path.stat()
    path.write_text(json.dumps({"text": "Snow is dry"}))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert torch.equal(first_gradient(sft(path, max_length=8)), uncached([{"text": "Snow is dry"}], max_length=8))
    encoded.clear()
    sft(path.rename("moved.jsonl"), max_length=8)
    assert not encoded and "(moved.jsonl, line 1)" in said()


def lower_casing():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"tokenizer": tiny.tokenizer(template=tiny.CHATML.replace("\n", ":"))},
        lambda: {"tokenizer": lower_casing()},
        lambda: {"assistant_only_loss": True},
    ],
)
def test_another_template_tokenizer_or_option_is_never_served_stale(change):
    stale = first_gradient(sft(ROWS))
    fresh = first_gradient(sft(ROWS, **change()))
    assert torch.equal(fresh, uncached(ROWS, **change())) and not torch.equal(fresh, stale)


def test_a_formatting_func_that_reads_a_file_is_never_served_stale():
    arguments = {"formatting_func": lambda row: Path("prefix.txt").read_text() + row["word"]}
    for prefix in ("Say ", "Sing "):
        Path("prefix.txt").write_text(prefix)
        assert torch.equal(
            first_gradient(sft([{"word": "la"}], arguments=arguments)), uncached([{"text": prefix + "la"}])
        )


def test_rows_that_differ_on_each_reading_are_not_cached(said):
    numbers = iter(range(99))
    sft([{"word": "la"}], arguments={"formatting_func": lambda row: f"{next(numbers)}"}).train()
    assert not TokenCache().entries() and "not cached" in said()


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(b"\x01" + path.read_bytes()[1:-1] + b"\x7f")]
)
def test_a_damaged_entry_is_rebuilt(damage, said):
    expected = first_gradient(sft(ROWS))
    files = list(snapshot())
    for path in files:
        damage(path)
        assert torch.equal(first_gradient(sft(ROWS)), expected)
    assert said().count("is damaged") == len(files) > 0


def test_a_cache_that_cannot_be_written_does_not_stop_training(said):
    Path("file").touch()
    assert torch.equal(first_gradient(sft(ROWS, token_cache_dir="file")), uncached(ROWS))
    assert "cannot be used" in said()


def test_the_command_lists_and_clears_and_a_live_trainer_continues(capsys):
    trainer = sft(ROWS, max_length=99)
    Path("cache/tokens/notes").mkdir()
    assert main(["cache"]) == 0 and "max_length=99  rows=5" in capsys.readouterr().out
    assert main(["cache", "clear", "zzz"]) == 2 and main(["cache", "clear"]) == 0
    assert not TokenCache().entries() and Path("cache/tokens/notes").exists()
    assert torch.equal(first_gradient(trainer), uncached(ROWS, max_length=99))
