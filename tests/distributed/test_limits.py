"""What sharding promises about memory, and what happens when a rank cannot be reached."""

import sys

import pytest
import torch

from tests import tiny
from tests.distributed import launch


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_rank_holds_the_whole_model_to_load_or_to_save(models, tmp_path, monkeypatch):
    large = tiny.model(hidden_size=512, intermediate_size=1536, num_hidden_layers=24)
    size = 4 * large.num_parameters()
    large.to(torch.bfloat16).save_pretrained(models / "large")
    tiny.tokenizer().save_pretrained(models / "large")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed tensors leave the count at once
    engines = ("fsdp", "zero3", "ddp")
    jobs = []
    for engine in engines:
        (tmp_path / engine).mkdir()
        jobs.append(("memory", {"folder": tmp_path / engine, "models": models, "options": launch.ENGINES[engine]}))
    launch.succeeded(launch.torchrun(launch.worker(*jobs), tmp_path))
    for rank in (0, 1):
        *sharded, replicated = (launch.reported(tmp_path / engine, "memory", rank) for engine in engines)
        assert replicated["loading"] > size
        assert all(size / 2 < peak["loading"] < 0.75 * size and peak["saving"] < 0.25 * size for peak in sharded)


@pytest.mark.xdist_group("engines")
def test_a_rank_that_is_stuck_in_a_collective_is_ended_with_the_cause(crashed):
    assert launch.reported(crashed["fsdp"], "stuck-codes", 0) == [1, None]
    assert "error: Rank 1 failed: RuntimeError: shape '[3]' is invalid" in (crashed["fsdp"] / "stuck.0.log").read_text()
