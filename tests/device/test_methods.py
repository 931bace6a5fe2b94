"""Every method on a simulated CUDA GPU and on a simulated MPS device: it trains, evaluates, resumes and generates."""

import io
import json
import re
import shutil
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, TrainerCallback

import trunkline
from tests import naive, runs, tiny
from tests.device.simulated import A100, T4, simulated
from tests.rollout import stage
from trunkline.cli.main import main
from trunkline.model import gradient_probe, probe
from trunkline.model.memory import release_spare
from trunkline.sampling import choose

DEVICES = {"cuda": ("cuda", A100), "t4": ("cuda", T4), "mps": ("mps", None)}
COMMON = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "logging_steps": 1, "learning_rate": 1e-2}
SAMPLING = {name: runs.OPTIONS[name] for name in ("num_generations", "max_completion_length", "stop_token_ids")}
COMPLETIONS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in runs.PAIRS]
LABELLED = [row | {"label": at % 2 == 0} for at, row in enumerate(COMPLETIONS)]
REWARDED = [row | {"reward": at / 2} for at, row in enumerate(COMPLETIONS)]
CHATS = [{"prompt": [{"role": "user", "content": text}]} for text in ("Sum?", "Total?")]
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
# Name: the trainer, its rows, its options, and the arguments that take a model folder of their own.
METHODS = {
    "sft": ("SFT", COMPLETIONS, {"gradient_checkpointing": True, "max_tokens_per_microbatch": 32}, ()),
    "sft-packing": ("SFT", COMPLETIONS * 20, {"packing": True, "max_length": 300}, ()),
    "dpo": ("DPO", runs.PAIRS, SYNCED | {"loss_type": ["sigmoid", "sft"]}, ()),
    "dpo-ref-model": ("DPO", runs.PAIRS, {}, ("ref_model",)),
    "dpo-precomputed": ("DPO", runs.PAIRS, {"precompute_ref_log_probs": True}, ()),
    "kto": ("KTO", LABELLED, {}, ()),
    "reward": ("Reward", runs.PAIRS, {}, ()),
    "grpo": ("GRPO", runs.ROWS, SAMPLING | SYNCED | {"beta": 0.1, "top_p": 0.9, "repetition_penalty": 1.2}, ()),
    "grpo-reused": ("GRPO", runs.ROWS, SAMPLING | {"num_iterations": 2, "top_entropy_quantile": 0.5}, ()),
    "grpo-reward-model": ("GRPO", runs.ROWS, SAMPLING | {"entropy_coef": 0.01}, ("reward_funcs",)),
    "rloo": ("RLOO", runs.ROWS, SAMPLING, ()),
    "ppo": ("PPO", runs.ROWS, SAMPLING | {"ppo_epochs": 1}, ()),
    "ppo-value-model": ("PPO", runs.ROWS, SAMPLING | {"ppo_epochs": 2}, ("value_model",)),
    "ilql": ("ILQL", REWARDED, {"steps_for_target_q_sync": 1}, ()),
    "rft": ("RFT", runs.ROWS[:3], SAMPLING, ()),
}
FAMILIES = [("falcon-alibi", "grpo"), ("falcon-alibi", "reward"), ("t5", "sft"), ("t5", "ppo"), ("t5", "ilql")]
FAMILIES += [("gemma2", "grpo"), ("qwen3-moe", "grpo"), ("qwen3_5", "grpo"), ("gpt-oss", "grpo"), ("llama4", "grpo")]
SCORER = {"num_hidden_layers": 1, "head_dim": 16}  # the narrowest heads that FlexAttention takes
QUICK = {("cuda", "grpo", True), ("mps", "ppo", False)}


@contextmanager
def on(name):
    kind, capability = DEVICES[name]
    with mock.patch.dict(choose.STEPS_PER_SYNC, cuda=4), simulated(kind, capability=capability) as device:
        yield device


@contextmanager
def unprobed():
    """Takes the fastest paths untried. The probes are most of a tiny run's work, and the same for every Llama."""

    def passes(check, **_):
        return None

    with (
        mock.patch.object(probe, "failure_reason", passes),
        mock.patch.object(choose, "failure_reason", passes),
        mock.patch.object(gradient_probe, "failure_reason", passes),
    ):
        yield


def save_models(family, **sizes):
    sizes |= {"num_hidden_layers": 1} if family == "llama" else {}
    tiny.model(family, **sizes).save_pretrained("model")
    tiny.model(family, seed=1, **sizes).save_pretrained("ref_model")
    classifier = AutoModelForSequenceClassification.from_config(tiny.model(num_labels=1, **SCORER).config)
    for folder in ("reward_funcs", "value_model"):
        classifier.save_pretrained(folder)
    for folder in ("model", "ref_model", "reward_funcs", "value_model"):
        tiny.tokenizer().save_pretrained(folder)


def build(method, lora=False, folder="out", **more):
    name, rows, options, companions = METHODS[method]
    arguments = {"reward_funcs": runs.spread_reward} if "num_generations" in options else {}
    return getattr(trunkline, f"{name}Trainer")(
        "model",
        args=getattr(trunkline, f"{name}Config")(folder, **COMMON | options | more),
        train_dataset=rows,
        eval_dataset=rows[:2],
        peft_config=LoraConfig(target_modules="all-linear") if lora else None,
        **arguments | {companion: companion for companion in companions},
    )


def cases():
    full = [(device, method, False) for device in DEVICES for method in METHODS]
    plain = ("sft", "dpo", "kto", "reward", "grpo", "ppo", "ilql", "rft")
    adapted = [(device, method, True) for device in ("cuda", "mps") for method in plain]
    return [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in full + adapted]


def train(trainer, device):
    before = naive.weights(trainer.model)
    trainer.train()
    assert trainer.model.device.type == DEVICES[device][0]
    assert not torch.equal(naive.weights(trainer.model), before)


def evaluate_save_and_generate(trainer, method):
    assert any(name.startswith("eval_") for name in trainer.evaluate())
    trainer.save_model("saved")
    assert list(Path("saved").glob("*.safetensors"))
    assert method == "reward" or len(trainer.generate(["Why?"], 2, max_new_tokens=4)) == 2


@pytest.mark.parametrize(("device", "method", "lora"), cases())
def test_a_method_trains_resumes_evaluates_saves_and_generates(device, method, lora, said):
    save_models("llama")
    with on(device):
        with nullcontext() if method in ("grpo", "reward") else unprobed():
            train(unbroken := build(method, lora), device)
        shutil.rmtree("out/checkpoint-2")
        with unprobed():
            resumed = build(method, lora)
            resumed.train(resume_from_checkpoint=True)
            assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))
            evaluate_save_and_generate(resumed, method)
    assert not re.search("because|faster path", said())  # it fell back on no slower path


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize(("family", "method"), FAMILIES)
def test_another_family_trains_evaluates_saves_and_generates(device, family, method):
    save_models(family)
    with on(device):
        train(trainer := build(method, max_steps=1), device)
        evaluate_save_and_generate(trainer, method)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_first_gradient_in_fp32_is_the_cpus(method):
    save_models("llama")
    options = {"max_steps": 1, "save_strategy": "no"}
    with unprobed():
        expected = runs.first_gradient(build(method, folder="cpu", use_cpu=True, **options))
        for device in ("cuda", "mps"):
            with on(device):
                gradient = runs.first_gradient(build(method, folder=device, bf16=False, **options))
            assert naive.relative_error(gradient, expected) < 1e-4, device


@pytest.mark.slow
def test_kept_graphs_change_nothing_in_a_run_that_generates_between_steps_and_loads_its_best_model():
    def run(folder, kept):
        texts = []

        class Generates(TrainerCallback):
            def on_step_end(self, *_, **__):
                texts.append(trainer.generate(["Why?"], 2, max_new_tokens=6))

        best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "max_steps": 3}
        best |= {"metric_for_best_model": "entropy", "greater_is_better": True}
        with on("cuda") as device, unprobed(), device.counting() as counts:
            trainer = build("grpo", folder=folder, **best)
            trainer.add_callback(Generates())
            if not kept:
                release_spare()
            trainer.train()
            assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
            entropy = trainer.evaluate()["eval_entropy"]
            return texts, entropy, naive.weights(trainer.model).tolist(), counts.captures.total()

    save_models("llama")
    (*ours, fewer), (*expected, more) = run("kept", True), run("fresh", False)
    assert ours == expected and fewer < more


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_iterative_sft(device):
    with on(device):
        args = trunkline.IterativeSFTConfig("out", learning_rate=1e-2)
        trainer = trunkline.IterativeSFTTrainer(tiny.model(), args, processing_class=tiny.tokenizer())
        ids = torch.tensor([[5, 6, 7, 8]], device=trainer.model.device)
        losses = [trainer.step(input_ids=list(ids), attention_mask=list(torch.ones_like(ids)))["loss"] for _ in "ab"]
        trainer.save_model("saved")
    assert losses[1] < losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_grpo_with_tools(device, monkeypatch):
    stage.script(monkeypatch, [stage.call("add", a=1, b=2), "It is ~."])
    options = COMMON | {"max_completion_length": 600, "num_generations": 2, "per_device_train_batch_size": 2}
    recorder, args = runs.Recorder(), trunkline.GRPOConfig("out", **options | {"max_steps": 1})
    with on(device), unprobed():
        choose.STEPS_PER_SYNC.clear()  # the script steers only the draws that the host makes
        trunkline.GRPOTrainer(
            stage.model(), recorder, args, CHATS, processing_class=tiny.tokenizer(), tools=[stage.add]
        ).train()
    assert [completion[1]["content"] for completion in recorder.calls[0]["completions"]] == ["3", "3"]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_commands_that_use_a_trained_adapter(device, monkeypatch, capsys):
    save_models("llama")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in runs.ROWS))
    Path("mine.py").write_text("def length(completion_ids, **_):\n    return [len(ids) for ids in completion_ids]\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Why?")))
    scoring = ["--dataset", "rows.jsonl", "--reward_funcs", "mine.py:length", "--max_completion_length", "4"]
    with on(device) as simulation, unprobed():
        (trainer := build("sft", lora=True)).train()
        trainer.save_model("adapter")
        assert main(["merge", "adapter", "merged"]) == 0
        for command in (["chat", "merged", "--max_new_tokens", "4"], ["eval", "--model", "adapter", *scoring]):
            with simulation.counting() as counts:
                assert main(command) == 0
            assert counts.launches


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_host_tensor_planted_in_a_loss_is_caught(device, monkeypatch):
    monkeypatch.setattr(
        "trunkline.model.scores.Scores.per_token", lambda scores, _: torch.ones(len(scores.token_to_sample))
    )
    with pytest.raises(AssertionError, match=r"mixed devices in mul at \S*sft.py:\d+"), on(device):
        runs.sft(COMPLETIONS, use_cpu=False).train()
