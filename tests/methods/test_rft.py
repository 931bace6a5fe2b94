"""RFT's selection against values worked by hand, and its gradient beside transformers' own loss."""

import copy
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from tests import naive, tiny
from tests.runs import OPTIONS, ROWS, Gradients, Recorder, lines, spread_reward
from trunkline import RFTConfig, RFTTrainer, TrunklineError
from trunkline.cli.main import main
from trunkline.methods.rft import Pool, select
from trunkline.types import Sample

STAGES = {"max_steps": -1, "num_train_epochs": 3, "n_improve_steps": 2, "start_percentile": 0.3, "end_percentile": 1}


def rft(model=None, rewards=spread_reward, rows=ROWS[:3], arguments=None, **options):
    model, config = tiny.model() if model is None else model, RFTConfig(**OPTIONS | STAGES | options)
    return RFTTrainer(model, rewards, config, rows, processing_class=tiny.tokenizer(), **arguments or {})


def pool_of(*scores):
    """One list of scores for each prompt, with completions that all differ."""
    samples = [Sample.of([prompt], [at]) for prompt, own in enumerate(scores) for at in range(len(own))]
    return Pool.empty().including(samples, np.concatenate(scores, dtype=float))


@pytest.mark.parametrize(
    ("scores", "percentile", "thresholds", "kept"),
    [
        ([[1, 2, 3, 4, 5], [10, 30, 20], [8, 6]], 0.5, [3.001, 7, 19.999], [4, 5, 30, 20, 8]),
        ([[1, 2, 3, 4, 5], [10, 30, 20], [8, 6]], 0.7, [3.801, 7.4, 23.999], [4, 5, 30, 8]),
        ([[0, 0, 0], [0, 1, 1], [0, 0, 1]], 0.5, [0.001, 0.001, 0.999], [1, 1, 1]),
        ([[1, 2, 3]], 0.5, [1.999], [2, 3]),
        ([[5, 5], [5]], 0.9, [4.999, 4.999], [5, 5, 5]),
        ([[np.nan, 1, 3], [np.nan], [7, 9]], 0.5, [2.001, 7.999], [3, 9]),
    ],
)
def test_selection_by_hand(scores, percentile, thresholds, kept):
    pool = pool_of(*scores)
    chosen, found = select(pool, percentile)
    assert sorted(found) == pytest.approx(thresholds) and pool.scores[chosen].tolist() == kept


def test_repeats_count_in_the_quantile_and_are_trained_once():
    samples = [Sample.of([1], [token]) for token in (5, 5, 5, 6, 7)]
    pool = Pool.empty().including(samples[:2], np.array([3.0, 3])).including(samples[2:], np.array([3.0, 2, 1]))
    assert [pool[index].target_ids for index in select(pool, 0.5)[0]] == [[5]]


def test_the_percentile_rises_within_a_round():
    assert [RFTConfig().percentile(stage) for stage in range(5)] == pytest.approx([0.7, 0.7625, 0.825, 0.8875, 0.7])


class Copies(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_begin(self, args, state, control, model, **_):
        self.seen.append(copy.deepcopy(model).eval())


def naive_selection(calls, percentile):
    pool = {}
    for call in calls:
        for prompt, reply, score in zip(call["prompts"], call["completion_ids"], call["rewards"], strict=True):
            pool.setdefault(prompt, []).append((tuple(reply), score))
    floors = {prompt: np.quantile([score for _, score in own], percentile) for prompt, own in pool.items()}
    low, high = min(floors.values()) + 0.001, max(floors.values()) - 0.001
    return {(p, reply) for p, own in pool.items() for reply, score in own if score >= np.clip(floors[p], low, high)}


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("variant", ["whole", "small batches, with LoRA"])
def test_three_stages_have_the_naive_gradient(family, variant):
    recorder, copies, gradients = Recorder(), Copies(), Gradients()
    arguments = {"callbacks": [copies, gradients]}
    options = {"per_device_train_batch_size": 99, "max_grad_norm": 0, "temperature": 1.5}
    if variant != "whole":
        arguments["peft_config"] = LoraConfig(fan_in_fan_out=family == "gpt2")
        options["max_tokens_per_microbatch"] = 20
    rft(tiny.model(family), recorder, arguments=arguments, **options).train()
    assert len(recorder.calls) == 2
    for model, gradient, rounds, percentile in zip(
        copies.seen, gradients.seen, (1, 1, 2), (0.3, 0.65, 0.3), strict=True
    ):
        kept = [
            (tiny.tokenizer()(p)["input_ids"], list(r)) for p, r in naive_selection(recorder.calls[:rounds], percentile)
        ]
        rows = kept if family == "t5" else [(p + r, [-100] * len(p) + r) for p, r in kept]
        assert naive.relative_error(gradient, naive.supervised_gradient(model, rows)) < 1e-4


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_stage_is_one_pass_at_a_constant_rate(drop_last):
    rft(per_device_train_batch_size=4, dataloader_drop_last=drop_last).train()
    steps = lines("out/metrics.jsonl")
    sizes = np.array([line["len_samples_selected"] for line in steps if "percentile" in line])
    ends = np.cumsum(np.maximum(sizes // 4, 1) if drop_last else -(-sizes // 4)).tolist()
    assert any(sizes % 4) and [line["step"] for line in steps if line["epoch"] % 1 == 0] == ends
    assert len(steps) == ends[-1] and {line["learning_rate"] for line in steps} == {1e-2}
    assert [line["pool_size"] for line in steps if "percentile" in line] == [12, 12, 24]
    assert len(lines("out/completions.jsonl")) == 24


def test_max_steps_overrides_the_stages():
    trainer = rft(max_steps=5, num_train_epochs=1, per_device_train_batch_size=99)
    assert trainer.train().global_step == trainer.state.epoch == 5


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_resume_at_every_step_is_exact(family):
    def build(**options):
        arguments = {"peft_config": LoraConfig()} if family == "llama" else None
        return rft(tiny.model(family), arguments=arguments, per_device_train_batch_size=6, **options)

    unbroken = build(save_strategy="steps", save_steps=1)
    steps = unbroken.train().global_step
    assert steps > 4
    for step in range(1, steps + 1):
        resumed = build(output_dir=f"run{step}")
        assert resumed.train(f"out/checkpoint-{step}").global_step == steps
        assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


def test_evaluation_reports_the_reward_and_leaves_training_alone():
    plain, recorder = rft(), Recorder()
    plain.train()
    watched = rft(rewards=recorder, arguments={"eval_dataset": ROWS[3:]}, eval_strategy="epoch", num_generations_eval=2)
    watched.train()
    assert torch.equal(naive.weights(watched.model), naive.weights(plain.model))
    scores = recorder.calls[-1]["rewards"]
    assert len(scores) == 6 and lines("out/metrics.jsonl")[-1]["eval_reward"] == pytest.approx(np.mean(scores))


@pytest.mark.parametrize(("score", "reason"), [(None, "no completion was given a score"), (1.0, "the same score")])
def test_a_run_without_signal_stops(score, reason):
    trainer = rft(rewards=lambda completions, **_: [score] * len(completions), max_steps_without_signal=2)
    with pytest.raises(TrunklineError, match=reason):
        trainer.train()


def test_what_cannot_be_honoured_is_refused():
    faults = {"start_percentile": 0.99, "end_percentile": 95, "n_improve_steps": 0, "n_generations_per_prompt": 0}
    for name, value in faults.items():
        with pytest.raises(TrunklineError, match=name):
            RFTConfig(**{name: value})
    with pytest.raises(TrunklineError, match=r"cosine.*need max_steps"):
        rft(lr_scheduler_type="cosine")
    with pytest.raises(TrunklineError, match="is a stream"):
        rft(rows=datasets.Dataset.from_list(ROWS).to_iterable_dataset(), max_steps=2)


def test_the_commands(model_folder, capsys):
    Path("rows.txt").write_text("One\nTwo\n")
    flags = ["--model", str(model_folder), "--dataset", "rows.txt", "--reward_funcs", "repetition"]
    flags += ["--max_new_tokens", "5", "--n_generations_per_prompt", "3", "--num_train_epochs", "2"]
    assert main(["check", "rft", *flags]) == 0 and "2 of 2 rows used" in capsys.readouterr().out
    assert main(["rft", *flags, "--output_dir", "saved"]) == 0 and Path("saved/checkpoint-2").is_dir()
    assert not torch.equal(naive.weights(AutoModelForCausalLM.from_pretrained("saved")), naive.weights(tiny.model()))


def test_rare_successes_are_not_drowned_in_failures():
    scores = np.zeros(64)
    scores[[3, 40]] = 1
    pool = SimpleNamespace(prompts=np.arange(64) // 32, scores=scores, contents=np.arange(64))
    assert select(pool, 0.7)[0].tolist() == [3, 40]
