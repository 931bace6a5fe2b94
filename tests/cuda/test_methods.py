"""Every method on the card: it has the CPU's gradient, and it trains, resumes, evaluates, saves and generates."""

import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests import naive, runs
from tests.device.test_methods import METHODS, build, evaluate_save_and_generate, save_models, train
from trunkline.cli.main import main

PLAIN = ("sft", "dpo", "kto", "reward", "grpo", "ppo", "ilql", "rft")
RUNS = [(method, False, {}) for method in METHODS] + [(method, True, {}) for method in PLAIN]
RUNS += [(method, False, {"fp16": True}) for method in ("sft-packing", "grpo")]


@pytest.fixture(autouse=True)
def _models():
    save_models("llama", head_dim=16)


@pytest.mark.parametrize("method", METHODS)
def test_the_first_gradient_in_fp32_is_the_cpus(method):
    options = {"max_steps": 1, "save_strategy": "no"}
    expected = runs.first_gradient(build(method, folder="cpu", use_cpu=True, **options))
    assert naive.relative_error(runs.first_gradient(build(method, bf16=False, **options)), expected) < 1e-4


@pytest.mark.parametrize(("method", "lora", "options"), RUNS, ids=str)
def test_a_method_trains_resumes_exactly_evaluates_saves_and_generates(method, lora, options, said):
    train(unbroken := build(method, lora, full_determinism=True, **options), "cuda")
    shutil.rmtree("out/checkpoint-2")
    resumed = build(method, lora, full_determinism=True, **options)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))
    evaluate_save_and_generate(resumed, method)
    assert not re.search("because|faster path", said())  # it fell back on no slower path


@pytest.mark.parametrize("devices", [(True, False), (False, True)], ids=["cpu to card", "card to cpu"])
def test_a_run_resumes_on_the_other_kind_of_device(devices):
    options = {"bf16": False, "adam_epsilon": 0.01}  # which keeps Adam from magnifying rounding
    (unbroken := build("grpo", use_cpu=devices[0], **options)).train()
    shutil.rmtree("out/checkpoint-2")
    (resumed := build("grpo", use_cpu=devices[1], **options)).train(resume_from_checkpoint=True)
    torch.testing.assert_close(naive.weights(resumed.model), naive.weights(unbroken.model))


def test_the_commands_that_use_a_trained_adapter(monkeypatch):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in runs.ROWS))
    Path("mine.py").write_text("def length(completion_ids, **_):\n    return [len(ids) for ids in completion_ids]\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Why?")))
    scoring = ["--dataset", "rows.jsonl", "--reward_funcs", "mine.py:length", "--max_completion_length", "4"]
    train(trainer := build("sft", lora=True), "cuda")
    trainer.save_model("adapter")
    assert main(["merge", "adapter", "merged"]) == 0
    assert main(["chat", "merged", "--max_new_tokens", "4"]) == 0
    assert main(["eval", "--model", "adapter", *scoring]) == 0
    assert main(["check", "grpo", "--model", "merged", *scoring]) == 0
