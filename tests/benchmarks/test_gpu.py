"""`make gpu` in its small form, and the models and rows that it makes up."""

import os
import re
import subprocess
import sys
import time
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.gpu import parts, run, text
from benchmarks.gpu.shapes import SHAPES, random_model, save_model
from benchmarks.workloads import WORKLOADS, Settings

ROOT = Path(__file__).parents[2]
HERE = Path(__file__).parent
WITHOUT_TRL = "import sys; sys.modules['trl'] = None; from benchmarks.gpu.__main__ import main; sys.exit(main())"


def command(*arguments):
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT), str(HERE)])
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900)


def table(report, title):
    """The rows of the table under a heading, by their first cell."""
    lines = [line for line in report.split(f"## {title}\n")[1].split("\n## ")[0].splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line[1:-1].split(" | ")] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def number(cell):
    return float(re.match(r"[\d.,e+-]+", cell)[0].replace(",", ""))


@pytest.mark.parametrize(("name", "weights"), [("dense", 596_049_920), ("hybrid", 752_393_024), ("moe", 1_334_628_352)])
def test_a_shape_has_the_weights_of_the_real_model(name, weights):
    model = random_model(SHAPES[name], False, torch.device("meta"))
    assert model.num_parameters() == SHAPES[name].weights == weights
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_the_rows_have_the_token_counts_of_gsm8k():
    """The expected counts are those of the real rows under SmolLM2's tokenizer."""
    tokenizer, rows = text.tokenizer(text.SMALLEST_VOCABULARY), text.rows()

    def length(chat, prompt=False):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=prompt, return_dict=False)
        assert tokenizer.unk_token_id not in ids
        return len(ids)

    made = {name: WORKLOADS[name].rows(rows) for name in ("fewshot", "zeroshot", "sft", "dpo")}
    fewshot, zeroshot = ([length(row["prompt"], True) for row in made[name][:4]] for name in ("fewshot", "zeroshot"))
    sft = [length(row["prompt"] + row["completion"]) for row in made["sft"]]
    dpo = [length(row["prompt"] + row[side]) for row in made["dpo"] for side in ("chosen", "rejected")]
    assert (fewshot, zeroshot, sum(sft), sum(dpo)) == ([327, 283, 291, 310], [144, 100, 108, 127], 3068, 6382)
    assert length(made["fewshot"][0]["prompt"][:-1]) == 206
    longest = {"fewshot": max(fewshot) + 128, "zeroshot": max(zeroshot) + 128, "sft": max(sft), "dpo": 2 * max(dpo)}
    assert longest.items() <= parts.ROW_TOKENS.items()


@pytest.mark.parametrize(
    ("name", "gigabytes", "first"),
    [("fewshot", 85, (32, False)), ("fewshot", 15.8, (2, False)), ("dpo", 15.8, (4, True)), ("sft", 6, (1, True))],
)
def test_trl_starts_at_the_largest_device_batch_that_may_fit(name, gigabytes, first):
    tries = parts.trl_settings(SHAPES["dense"], name, Settings("model", 2, 1), gigabytes * 1e9)
    found = [(settings.device_batch, settings.checkpointing) for settings in tries]
    assert (found[0], found[-1]) == (first, (1, True))


@pytest.mark.slow
def test_on_a_small_card_both_libraries_score_dpo_s_reference_beforehand():
    def settings_for(gigabytes):
        [part] = parts.chosen(parts.all_parts(Path(), False, "fp32", gigabytes * 1e9), ["dpo"])[1:2]
        return replace(part.attempts[0].args[2], steps=2)

    assert settings_for(24).keeps_reference and not settings_for(15.8).keeps_reference
    save_model(SHAPES["dense"], True, Path("dense"))
    small_card = replace(settings_for(15.8), checkpointing=False)
    ours, theirs = (parts.time_workload(library, "dpo", small_card) for library in ("trunkline", "trl"))
    assert ours.paths.run_config["options"]["precompute_ref_log_probs"]
    assert ours.logged["grad_norm"] == pytest.approx(theirs.logged["grad_norm"], rel=1e-3)


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_writes_nothing():
    done = command("-m", "benchmarks.gpu")
    assert done.returncode == 2 and "finds no CUDA GPU" in done.stderr and not Path("gpu-report.md").exists()


@pytest.mark.slow
def test_the_small_form_reports_every_part_after_planted_faults():
    done = command("-m", "planted_parts", "--small", "--minutes", "20")
    report = Path("gpu-report.md").read_text(encoding="utf-8")
    outcomes = table(report, "Parts")
    assert done.returncode == 1, done.stderr
    planted = {
        "raises": ("failed", "ValueError: planted \\| \\<b>"),
        "hangs": ("failed", "stopped after"),
        "crashes": ("failed", "SIGKILL"),
        "never fits": ("failed", "OutOfMemoryError"),
        "fits at last": ("passed", "attempt 2"),
        "needs what failed": ("left out", "raises"),
        "some tests fail": ("failed", "1 passed, 2 failed, 1 skipped"),
        "copies the report": ("passed", ""),
        "tests": ("skipped", "0 passed, 0 failed"),
    }
    for name, (status, note) in planted.items():
        assert outcomes[name]["Outcome"] == status and note in outcomes[name]["Note"], outcomes[name]
    assert [row["Outcome"] for name, row in outcomes.items() if name not in planted] == ["passed"] * 15, report
    assert re.search(r"### hangs\n.*? in hang\n", report, re.DOTALL)
    left_behind = int(Path("child.pid").read_text())
    assert not psutil.pid_exists(left_behind) or psutil.Process(left_behind).status() == psutil.STATUS_ZOMBIE
    earlier = table(Path("copy.md").read_text(encoding="utf-8"), "Parts")
    assert [earlier[name]["Outcome"] for name in ("hangs", "tests")] == ["failed", "not started"]

    steady, work = table(report, "Steady steps"), table(report, "Warm-up and work")
    assert list(steady) == ["dense fewshot", "dense sft", "dense dpo", "dense zeroshot", "hybrid lora", "moe attention"]
    for name, row in steady.items():
        ours, theirs = work[f"{name} trunkline"], work[f"{name} trl"]
        assert number(row["Ratio"]) == pytest.approx(number(row["TRL"]) / number(row["trunkline"]), rel=0.1)
        assert number(row["TRL"]) == pytest.approx(number(theirs["Each step"].split()[1]), abs=0.006)
        assert number(row["Our peak"]) > 0 and number(row["Planned"]) > 0 and ours["Trained"] == theirs["Trained"]
        assert number(ours["Tokens"]) == pytest.approx(number(theirs["Tokens"]), rel=0.05)  # a few draws end early
        for column in ("Tokens", "Loss", "Gradient norm") if name in ("dense sft", "dense dpo") else ():
            assert number(ours[column]) == pytest.approx(number(theirs[column]), rel=1e-3)
    paths = table(report, "Paths and the sampler-trainer gap")
    assert [paths[name]["Batches"] for name in ("dense fewshot", "moe attention")] == ["tree", "tree"]
    sampled = ("dense fewshot", "hybrid lora", "moe attention")
    assert all(0 <= number(paths[name]["Mean gap"]) < 1e-5 for name in sampled)
    # Two layers of rank 16, whose q and o are 32 by 32, and whose k and v are 32 by 16.
    assert number(work["moe attention trunkline"]["Trained"]) == 2 * 16 * (2 * 64 + 2 * 48)
    assert paths["hybrid lora"]["Batches"] == "tree, state handed down"
    assert f"| torch | {torch.__version__} |" in report


@pytest.mark.slow
def test_a_missing_trl_is_reported_and_is_no_failure():
    done = command("-c", WITHOUT_TRL, "--small", "sft")
    outcomes = table(Path("gpu-report.md").read_text(encoding="utf-8"), "Parts")
    assert done.returncode == 0, done.stderr
    assert {name: row["Outcome"] for name, row in outcomes.items()} == {
        "dense model": "passed",
        "dense sft trunkline": "passed",
        "dense sft trl": "skipped",
    }


def test_parts_past_the_time_limit_are_left_out(monkeypatch):
    options = Namespace(parts=["sft"], minutes=1, report=Path("new/report.md"), small=True, precision=None)
    monkeypatch.setattr(run, "_start_method", lambda log: "spawn")
    assert run.run(options, time.monotonic() - 60) == 1
    outcomes = table(options.report.read_text(encoding="utf-8"), "Parts")
    assert [(row["Outcome"], "time limit" in row["Note"]) for row in outcomes.values()] == [("left out", True)] * 3


@pytest.mark.parametrize(("share", "left", "status"), [(0.1, 60, "failed"), (60, 0.1, "left out")])
def test_a_part_is_blamed_only_for_passing_its_own_share(share, left, status):
    part = parts.Part("sleeps", [partial(time.sleep, 600)], 1)
    assert run._run_part(part, share, left, Path("log"), "spawn").status == status
