"""A resume at any step gives the weights of an unbroken run, to the last bit."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from tests import naive, tiny
from tests.runs import ROWS, grpo, lines, spread_reward
from trunkline import RewardError, TrunklineError

SAVING = {"save_strategy": "steps", "save_steps": 1}


def noisy_reward(completion_ids, **_):
    return [random.random() + np.random.rand() + torch.rand(()).item() for _ in completion_ids]


def untimed(entries):
    return [
        {k: v for k, v in entry.items() if not any(word in k for word in ("time", "second", "perf/"))}
        for entry in entries
    ]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rows": ROWS[:5], "warmup_steps": 2, "weight_decay": 0.1, "logging_steps": 3}),
        ("qwen3", {"num_iterations": 2, "steps_per_generation": 2, "beta": 0.1}),
        ("gpt2", {"lora": True, "beta": 0.1, "optim": "adafactor"}),
        ("qwen3-moe", {"optim": "adamw_8bit", "lr_scheduler_type": "cosine", "gradient_checkpointing": True}),
        (
            "llama",
            {
                "use_adaptive_entropy": True,
                "entropy_target": 9,
                "beta": 0.1,
                "sync_ref_model": True,
                "ref_model_sync_steps": 2,
            },
        ),
        ("t5", {"num_iterations": 3, "bf16": True}),
    ],
)
@pytest.mark.slow
def test_from_every_step(family, options):
    def build(**more):
        settings = options | more
        adapter = LoraConfig(fan_in_fan_out=True) if settings.pop("lora", False) else None
        return grpo(tiny.model(family), noisy_reward, peft_config=adapter, max_steps=7, **settings)

    unbroken = build(output_dir="unbroken", **SAVING)
    unbroken.train()
    for step in range(1, 8):
        shutil.copytree("unbroken", f"run{step}")
        resumed = build(output_dir=f"run{step}")
        resumed.train(f"run{step}/checkpoint-{step}")
        assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model)), step
        assert untimed(resumed.state.log_history) == untimed(unbroken.state.log_history)
        for name in ("metrics.jsonl", "completions.jsonl"):
            assert untimed(lines(f"run{step}/{name}")) == untimed(lines(f"unbroken/{name}"))


def test_with_the_users_own_optimizer_and_scheduler():
    def build(**options):
        model = tiny.model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return grpo(model, optimizers=(optimizer, schedule), max_steps=4, **options)

    unbroken, resumed = build(**SAVING), build(output_dir="second")
    unbroken.train()
    resumed.train("out/checkpoint-2")
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))
    assert [line["learning_rate"] for line in lines("out/metrics.jsonl")] == pytest.approx([0.1, 0.01, 0.01, 0.001])


def test_a_finished_run_can_be_extended():
    unbroken = grpo(max_steps=5, lr_scheduler_type="constant", output_dir="unbroken")
    unbroken.train()
    grpo(max_steps=2, lr_scheduler_type="constant", **SAVING).train()
    resumed = grpo(max_steps=5, lr_scheduler_type="constant")
    assert resumed.train(True).global_step == 5
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


def test_after_a_callback_stopped_it():
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = state.global_step == 2

    unbroken, resumed = grpo(max_steps=4, output_dir="unbroken"), grpo(max_steps=4)
    unbroken.train()
    assert grpo(max_steps=4, callbacks=[Stop()]).train().global_step == 2
    resumed.train(True)
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


@pytest.mark.parametrize("failing_step", [0, 2])
@pytest.mark.parametrize("failure", [lambda: 1 / 0, lambda: [1.0]])
def test_a_failing_reward_leaves_a_checkpoint_that_resumes(failing_step, failure):
    def fragile(trainer_state, **keywords):
        return failure() if trainer_state.global_step == failing_step else spread_reward(**keywords)

    unbroken, resumed = grpo(max_steps=4, output_dir="unbroken"), grpo(max_steps=4)
    unbroken.train()
    with pytest.raises(RewardError, match=r"'fragile'.*train_dataset, row \d"):
        grpo(rewards=fragile, max_steps=4).train()
    assert Path(f"out/checkpoint-{failing_step}").is_dir()
    resumed.train(True)
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": ROWS[::-1]}, "data, tokenizer or template"),
        ({"seed": 1}, "seed 42 -> 1"),
        ({"optim": "sgd"}, "cannot change the optimizer"),
        ({"beta": 0.1}, "reference policy"),
        ({"model": tiny.model("gpt2")}, "another model"),
        ({"peft_config": LoraConfig()}, "another model or adapter"),
    ],
)
def test_a_resume_of_something_else_is_refused(change, message):
    grpo(**SAVING).train()
    with pytest.raises(TrunklineError, match=message):
        grpo(**change).train(True)
    assert len(lines("out/metrics.jsonl")) == 2


def test_an_update_keeps_its_stored_size_unless_the_data_starts_afresh(said):
    grpo(**SAVING).train()
    grpo(max_steps=3, per_device_train_batch_size=4).train(True)
    assert "keeps its stored size" in said() and len(lines("out/completions.jsonl")) == 24
    grpo(max_steps=3, per_device_train_batch_size=4, rows=ROWS[:1], ignore_data_skip=True).train(True)
    assert [line["prompt"] for line in lines("out/completions.jsonl")[16:]] == [ROWS[0]["prompt"]] * 4


@pytest.mark.parametrize(("seed", "alpha", "message"), [(5, 4, "frozen weights"), (0, 400, "lora_alpha")])
def test_an_adapter_resumes_only_on_its_own_base_and_settings(seed, alpha, message):
    grpo(peft_config=LoraConfig(lora_alpha=4), **SAVING).train()
    with pytest.raises(TrunklineError, match=message):
        grpo(tiny.model(seed=seed), peft_config=LoraConfig(lora_alpha=alpha)).train(True)


def test_a_held_rollout_cannot_change_its_temperature():
    grpo(num_iterations=2, **SAVING).train()
    with pytest.raises(TrunklineError, match="holds a rollout from before temperature"):
        grpo(num_iterations=2, temperature=0.5).train("out/checkpoint-1")
