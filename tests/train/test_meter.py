"""The speed metrics, against tokens counted by hand and a clock that only the model moves."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from tests.runs import grpo, lines, preference, sft
from trunkline.engine import timing
from trunkline.train import meter

# A token a byte, and an end token that is never fed: 8, 8 and 7 fed, of which "abcdef" is common and "x" is in two.
ROWS = [{"prompt": "abcdef", "completion": completion} for completion in ("xy", "xz", "w")]


@pytest.mark.parametrize(
    ("family", "options", "computed"),
    [("llama", {}, 6 + 3 + 1), ("llama", {"max_tokens_per_microbatch": 8}, 8 + 8 + 7), ("bloom", {}, 3 * 8)],
    ids=["one tree", "a tree each", "padded"],
)
def test_tokens_are_those_counted_by_hand(family, options, computed):
    trainer = sft(ROWS, tiny.model(family), per_device_train_batch_size=3, **options)
    trainer.train()
    for logged in (lines("out/metrics.jsonl")[0], trainer.state.log_history[0]):
        assert logged["perf/tokens_computed"] == computed
        assert logged["perf/tokens_distinct"] == 10
        assert logged["perf/tree_saving"] == pytest.approx(1 - computed / 23)
        assert logged["perf/tokens_per_second"] * logged["step_time"] == pytest.approx(9 + 9 + 8)


@pytest.fixture
def clock(monkeypatch):
    """A second passes in each forward without gradients, and ten in each with them."""
    now = [0.0]
    for module in (timing, meter):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def watch(model):
        def tick(*_):
            now[0] += 10 if torch.is_grad_enabled() else 1

        model.model.embed_tokens.register_forward_hook(tick)
        return model

    return watch


@pytest.mark.parametrize("separate", [False, True], ids=["swapped in", "a model of its own"])
def test_an_offline_reference_is_timed_apart_from_the_update(clock, separate):
    arguments = {"ref_model": clock(tiny.model(seed=1))} if separate else {}
    preference("DPO", model=clock(tiny.model()), arguments=arguments, max_steps=1).train()
    [logged] = lines("out/metrics.jsonl")
    assert [logged[f"time/{phase}"] for phase in meter.PHASES] == [0, 0, 1, 10] and logged["step_time"] == 11


def test_phases_add_up_and_a_reused_rollout_is_sampled_once(clock):
    grpo(clock(tiny.model()), beta=0.1, num_iterations=2).train()
    first, second = steps = lines("out/metrics.jsonl")
    assert first["time/sample"] > 0 and first["time/reference"] > 0 and second["time/sample"] == 0
    assert all(sum(step[f"time/{phase}"] for phase in meter.PHASES) == step["step_time"] for step in steps)


def test_the_last_line_gives_the_runs_rate_and_peak(clock, monkeypatch, capsys):
    peaks = iter([3e9, 2e9])
    monkeypatch.setattr(meter, "peak_bytes", lambda device: next(peaks))
    sft(ROWS, clock(tiny.model()), per_device_train_batch_size=3, max_steps=2).train()
    assert re.search(r"Trained 2 steps in \S+: 3 tokens/s, peak memory 3\.0 GB", capsys.readouterr().err)  # 52 in 20 s


@pytest.mark.parametrize(("platform", "expected"), [("linux", 5 * 1024), ("darwin", 5), ("win32", 7)])
def test_each_system_reports_its_peak_in_its_own_unit(monkeypatch, platform, expected):
    usage, memory = SimpleNamespace(ru_maxrss=5), SimpleNamespace(peak_wset=7)
    monkeypatch.setitem(sys.modules, "resource", SimpleNamespace(RUSAGE_SELF=0, getrusage=lambda _: usage))
    monkeypatch.setattr(meter, "psutil", SimpleNamespace(Process=lambda: SimpleNamespace(memory_info=lambda: memory)))
    monkeypatch.setattr(meter, "sys", SimpleNamespace(platform=platform))
    assert meter.peak_bytes(torch.device("cpu")) == expected
