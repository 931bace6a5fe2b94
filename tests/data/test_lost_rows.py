"""Tests that cut, dropped and skipped rows cause a warning, and that clean data causes none."""

import json
import logging
from pathlib import Path

import pytest

import trunkline
from tests import tiny
from tests.runs import sft, spread_reward
from trunkline.cli.main import main

SAMPLING = {"max_prompt_length": 16, "max_completion_length": 2}
METHODS = {
    "SFT": {"max_length": 16, "truncation_mode": "keep_end"},
    "DPO": {"max_prompt_length": 8},
    "KTO": {"max_prompt_length": 8},
    "Reward": {"max_length": 16},
    "ILQL": {"max_length": 16},
    **dict.fromkeys(["GRPO", "RLOO", "PPO", "RFT"], SAMPLING),
}


@pytest.fixture
def warned(caplog):
    """Captures what a script would see if its logging showed only warnings."""
    return lambda: "\n".join(
        r.getMessage() for r in caplog.records if r.name == "trunkline" and r.levelno >= logging.WARNING
    )


def rows_for(method, *prompts):
    if method in ("DPO", "KTO", "Reward"):
        return [{"prompt": prompt, "chosen": " So.", "rejected": " No."} for prompt in prompts]
    if METHODS[method] is SAMPLING:
        return [{"prompt": prompt} for prompt in prompts]
    return [{"prompt": prompt, "completion": " So.", "reward": at} for at, prompt in enumerate(prompts)]


@pytest.mark.parametrize("method", METHODS)
def test_every_trainer_warns_of_each_set_that_loses_rows(method, model_folder, warned):
    def build(train, held_out):
        options = {"use_cpu": True, "max_steps": 1, "eval_strategy": "epoch"} | METHODS[method]
        args = getattr(trunkline, f"{method}Config")("out", **options)
        more = {"reward_funcs": spread_reward} if METHODS[method] is SAMPLING else {}
        kind = getattr(trunkline, f"{method}Trainer")
        return kind(str(model_folder), args=args, train_dataset=train, eval_dataset=held_out, **more)

    clean, long = rows_for(method, "Why?", "How?", "How?"), rows_for(method, "Who?", "When?", "Why?" * 9)
    trainer = build(clean, clean)
    assert not warned()
    trainer.evaluate(long)
    assert warned().count("(eval_dataset, row 2)") == 1
    build(long, {"a": clean, "b": long})
    assert "(train_dataset, row 2)" in warned() and "(eval_dataset['b'], row 2)" in warned() and "['a']" not in warned()


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": "Rain" * 9}, {"max_length": 8}, "1 cut to max_length=8"),
        ({"input_ids": [5, 6], "labels": [-100, -100]}, {}, "1 dropped, with no token to train"),
        ({"text": 5.5j}, {"skip_bad_rows": True}, "1 skipped"),
        ({"input_ids": [5, 9999]}, {"skip_bad_rows": True}, "1 skipped"),
        ({"text": "Snow"}, {"dataloader_drop_last": True, "per_device_train_batch_size": 2}, "leaves out 1 of 3"),
    ],
)
def test_each_kind_of_loss_is_a_warning_from_the_cache_too(row, options, message, warned):
    for times in (1, 2):
        sft([{"text": "Rain"}, {"text": "Wind"}, row], **options)
        assert warned().count(message) == times


@pytest.mark.parametrize("logger", ["", "trunkline"])
@pytest.mark.parametrize("handler", [logging.NullHandler, logging.StreamHandler])
def test_a_script_sees_a_loss_once_whatever_logging_it_has_set_up(logger, handler, monkeypatch, capsys):
    root = logging.getLogger()
    with monkeypatch.context() as patch:  # pytest needs its own handlers restored before the test ends
        patch.setattr(root, "handlers", [])
        patch.setattr(root, "level", logging.WARNING)
        patch.setattr(logging.getLogger(logger), "handlers", [*logging.getLogger(logger).handlers, handler()])
        sft([{"text": "Rain" * 9}], max_length=8)
    assert capsys.readouterr().err.count("1 cut to max_length=8") == 1


def test_rows_that_are_split_lose_nothing(warned, said):
    sft([{"text": "Rain" * 9}], max_length=8, packing=True, packing_strategy="bfd_split")
    assert "1 split" in said() and not warned()


def stream(*long):
    return lambda: ({"text": "Rain" * (9 if at in long else 1)} for at in range(9))


def test_a_stream_warns_as_soon_as_it_loses_a_row_past_its_check(monkeypatch, warned):
    monkeypatch.setattr("trunkline.data.survey.STREAM_PREVIEW", 2)
    options = {"max_length": 8, "per_device_train_batch_size": 3, "max_steps": 3}
    trainer = sft(stream(), **options)
    trainer.train()
    trainer.evaluate(stream())
    assert not warned()
    trainer.evaluate(stream(3, 8))
    sft(stream(4, 5, 6), **options | {"max_steps": 2}).train()
    assert warned().splitlines() == [
        "eval_dataset, as far as it was read: 4 rows used, 1 cut to max_length=8.",
        "eval_dataset, as far as it was read: 9 rows used, 2 cut to max_length=8.",
        "train_dataset, as far as it was read: 5 rows used, 1 cut to max_length=8.",
        "train_dataset, as far as it was read: 7 rows used, 3 cut to max_length=8.",
    ]


def test_a_streams_skipped_rows_and_last_rows_still_count_in_its_second_epoch(monkeypatch, said, warned):
    monkeypatch.setattr("trunkline.data.survey.STREAM_PREVIEW", 2)
    rows = [*stream()(), {"text": 5.5j}]
    sft(iter(rows), skip_bad_rows=True, dataloader_drop_last=True, per_device_train_batch_size=4, max_steps=3).train()
    assert "9 rows used, 1 skipped" in warned() and "the stream's last 1 row" in warned()
    assert said().count("9 rows used, 1 skipped") == 2


def test_an_iterative_step_warns(warned):
    args = trunkline.IterativeSFTConfig("out", use_cpu=True, max_length=8)
    trainer = trunkline.IterativeSFTTrainer(tiny.model(), args, processing_class=tiny.tokenizer())
    trainer.step(texts=["Rain"])
    assert not warned()
    trainer.step(texts=["Rain" * 9])
    assert "1 cut to max_length=8" in warned()


@pytest.mark.parametrize("command", ["sample", "eval"])
def test_the_commands_that_score_warn(command, model_folder, warned):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "Why?" * 9, "solution": "1"}))
    flags = f"--model {model_folder} --dataset rows.jsonl --reward_funcs accuracy --max_completion_length 2"
    assert main([command, *flags.split(), "--max_prompt_length", "8"]) == 0
    assert "1 cut to max_prompt_length=8" in warned()


def test_sample_warns_of_the_completions_that_it_leaves_out(model_folder, warned):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "Why?"}))
    flags = f"--model {model_folder} --dataset rows.jsonl --max_completion_length 4 --drop_truncated"
    assert main(["sample", *flags.split()]) == 0
    assert "Completions that were left out: 1 truncated" in warned()
