import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.runs import OPTIONS, ROWS, grpo, lines
from trunkline.cli import scorer
from trunkline.cli.main import main
from trunkline.model.loading import ModelSource

REWARDS = """
def spread(completion_ids, **_):
    print("noise")
    return [sum(ids) % 17 / 17 for ids in completion_ids]

def partly(completion_ids, number, **_):
    return [None if n == 0 else float(ids[0] % 2) for ids, n in zip(completion_ids, number)]

def add(a: int, b: int) -> int:
    '''Adds.

    Args:
        a: One.
        b: Another.
    '''
    return a + b

class Room:
    def reset(self, **row): pass
    def get_reward(self): return 0.25
"""
RECIPE = Path(__file__).parents[2] / "examples" / "gsm8k.yaml"


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def flags(model_folder):
    write("rows.jsonl", ROWS)
    write("chats.jsonl", [{"question": row["prompt"], "label": "a"} for row in ROWS])
    Path("mine.py").write_text(REWARDS)
    Path("run.yaml").write_text(json.dumps(OPTIONS | {"model": str(model_folder), "dataset": "rows.jsonl"}))
    return ["--config", "run.yaml", "--reward_funcs", "mine.py:spread"]


@pytest.fixture
def evaluate(flags, capsys):
    def run(*more):
        assert main(["eval", *flags, "--json", *more]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def sample(flags, capsys):
    def run(*more, flags=flags):
        assert main(["sample", *flags, *more]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_a_training_option_that_is_given_as_a_flag_is_a_warning(evaluate, said):
    evaluate("--learning_rate", "1")
    assert "no effect in this run:\n  learning_rate: only training reads it" in said()


def test_eval_gives_what_a_trainer_does_and_writes_nothing(evaluate, said):
    results = evaluate()
    assert not Path("out").exists() and "are for training" in said() and "learning_rate" in said()
    assert "have no effect" not in said()
    expected = grpo().evaluate(ROWS)["eval_reward"]
    reward = results["model"]["metrics"]["reward"]
    assert reward["low"] < reward["mean"] == pytest.approx(expected) and reward["mean"] < reward["high"]


def test_the_statistics_are_those_of_the_samples(evaluate, sample):
    more = ["--reward_funcs", "mine.py:spread", "mine.py:partly", "--reward_weights", "1", "2", "--min_new_tokens", "6"]
    rows = sample(*more)
    table = np.array([row["rewards"]["partly"] for row in rows[4:]]).reshape(5, 4)
    model = evaluate(*more, "--pass_reward", "partly")["model"]
    assert model["unscored"] == {"reward": 0, "rewards/spread": 0, "rewards/partly": 4}
    means = {name: one["mean"] for name, one in model["metrics"].items()}
    assert means["reward"] == pytest.approx(np.mean([row["reward"] for row in rows]))
    assert means["rewards/partly"] == pytest.approx(table.mean()) == means["pass@1"]
    assert means["pass@4"] == pytest.approx(table.max(1).mean()) and model["metrics"]["pass@4"]["prompts"] == 5
    assert model["truncated"] == sum(row["finish_reason"] == "length" for row in rows)


def test_a_model_differs_from_itself_by_nothing(evaluate, model_folder):
    for one in evaluate("--baseline", str(model_folder))["difference"]["metrics"].values():
        assert one == {"mean": 0, "low": 0, "high": 0, "prompts": 6}


def test_an_adapter_beside_its_base_with_one_in_memory(evaluate, model_folder, monkeypatch):
    base = type(tiny.model()).from_pretrained(model_folder)
    get_peft_model(base, LoraConfig(init_lora_weights=False, lora_alpha=64)).save_pretrained("adapter")
    loaded, load = [], ModelSource.load_frozen

    def watched(*args, **kwargs):
        assert not any(earlier() for earlier in loaded)
        loaded.append(weakref.ref(model := load(*args, **kwargs)))
        return model

    monkeypatch.setattr(ModelSource, "load_frozen", watched)
    results = evaluate("--model", "adapter", "--baseline", str(model_folder))
    ours, theirs, gap = (results[name]["metrics"]["reward"]["mean"] for name in ("model", "baseline", "difference"))
    assert len(loaded) == 2 and gap == pytest.approx(ours - theirs) and gap != 0


def test_only_prompts_that_both_models_take_are_compared(evaluate, said):
    tiny.model(max_position_embeddings=24).save_pretrained("short")
    tiny.tokenizer().save_pretrained("short")
    results = evaluate("--baseline", "short", "--truncation_strategy", "delete")
    assert results["prompts"] == 4 and results["difference"]["metrics"]["reward"]["high"] == 0
    assert "2 prompts that only one" in said()


def test_the_summary_and_the_file(flags, capsys):
    assert main(["eval", *flags, "mine.py:partly", "--max_rows", "3", "--output", "scores.json"]) == 0
    shown, stored = capsys.readouterr().out, json.loads(Path("scores.json").read_text())
    assert f"{stored['model']['metrics']['reward']['mean']:.4f} [" in shown and stored["prompts"] == 3
    assert "4 have no score for rewards/partly" in shown and "on 2 prompts" in shown and "at least 1" in shown


def test_greedy_is_the_stock_models(sample):
    rows, tokenizer = sample("--temperature", "0", "--min_new_tokens", "10"), tiny.tokenizer()
    ids = torch.tensor([tokenizer(ROWS[0]["prompt"])["input_ids"]])
    stops = [tiny.EOS, *OPTIONS["stop_token_ids"]]
    stock = tiny.model().generate(ids, max_new_tokens=10, do_sample=False, suppress_tokens=stops)[0, ids.shape[1] :]
    assert len(rows) == 6 and rows[0]["completion"] == tokenizer.decode(stock, skip_special_tokens=True)


def test_best_of_n_is_the_best_of_the_same_draws(sample):
    every, best = sample(), sample("--best_of", "4")
    assert best == [
        max((row for row in every if row["prompt"] == one["prompt"]), key=lambda r: r["reward"]) for one in ROWS
    ]
    kept = [row for row in every if row["reward"] >= 0.3 and row["finish_reason"] == "stop"]
    assert sample("--min_reward", "0.3", "--drop_truncated") == kept and 0 < len(kept) < len(every)


def test_the_command_line_says_how_many_of_the_best_to_keep(sample):
    assert len(sample("--best_of", "4", "--num_generations", "2")) == 2 * len(ROWS)


def test_eval_prefers_the_files_count_for_evaluation(evaluate, said):
    Path("run.yaml").write_text(json.dumps(json.loads(Path("run.yaml").read_text()) | {"num_generations_eval": 2}))
    assert evaluate()["num_generations"] == 2 and "num_generations_eval" not in said()
    assert evaluate("--num_generations", "3")["num_generations"] == 3


def test_system_opens_the_rows_that_have_none(sample, evaluate):
    chats = [[{"role": "system", "content": text}, {"role": "user", "content": "Hi"}] for text in ("Brief.", "Own.")]
    write("bare.jsonl", [{"prompt": chats[0][1:]}, {"prompt": chats[1]}])
    write("full.jsonl", [{"prompt": chat} for chat in chats])
    rows = sample("--dataset", "bare.jsonl", "--system", "Brief.", "--best_of", "4")
    assert [row["prompt"] for row in rows] == chats and rows[1]["row"] == "bare.jsonl, line 2"
    assert evaluate("--dataset", "bare.jsonl", "--system", "Brief.") == evaluate("--dataset", "full.jsonl")


def test_chunks_do_not_repeat_their_random_numbers(sample, monkeypatch):
    monkeypatch.setattr(scorer, "CHUNK_COMPLETIONS", 4)
    write("same.jsonl", [ROWS[0]] * 3)
    assert len({row["completion"] for row in sample("--dataset", "same.jsonl", "--min_new_tokens", "6")}) == 12


@pytest.mark.parametrize("data", [["rows.jsonl"], ["chats.jsonl"], ["chats.jsonl", "--max_completion_length", "3"]])
def test_sft_reads_what_sample_writes(sample, flags, model_folder, data, said):
    sample("--output", "drawn.jsonl", "--dataset", *data, flags=flags[:2])
    count = len(rows := lines("drawn.jsonl"))
    assert count > 12 and "reward" not in rows[0] and rows[0]["columns"]
    assert main(["sft", "--model", str(model_folder), "--dataset", "drawn.jsonl", "--max_steps", "1"]) == 0
    assert f"drawn.jsonl: {count} of {count} rows used" in said()


def test_tools_and_environments(sample, evaluate, flags):
    rows = sample("--dataset", "chats.jsonl", "--tools", "mine.py:add", "--max_rows", "1", flags=flags[:2])
    assert rows[0]["tools"][0]["function"]["name"] == "add"
    results = evaluate("--dataset", "chats.jsonl", "--environment_factory", "mine.py:Room")
    assert results["model"]["metrics"]["rewards/Room"]["mean"] == 0.25


def test_a_file_is_replaced_only_when_asked_and_only_by_results(flags, capsys):
    Path("kept").write_text("mine")
    assert main(["sample", *flags, "--output", "kept"]) == 2 and "--overwrite" in capsys.readouterr().err
    assert main(["sample", *flags, "--output", "kept", "--overwrite", "--dataset", "lost.jsonl"]) == 2
    assert Path("kept").read_text() == "mine"
    assert main(["sample", *flags, "--output", "kept", "--overwrite"]) == 0 and lines("kept")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval", "--reward_funcs is required"),
        ("eval --reward_funcs format --pass_at 5", "pass_at=5 needs"),
        ("eval --reward_funcs format --greedy --pass_at 2", "greedy"),
        ("eval --reward_funcs format --pass_reward formt", "Did you mean 'format'"),
        ("eval --reward_funcs accuracy", "solution"),
        ("eval --reward_funcs format --baseline ./lost", "Cannot load model './lost'"),
        ("sample --best_of 8", "--best_of chooses by reward"),
        ("sample --best_of 2 --num_generations 2", "best_of=2 chooses nothing"),
        ("sample --system lost.txt", "--system lost.txt cannot be read"),
        ("sample --output lost/a.jsonl", "--output lost/a.jsonl"),
        ("sample --temperature -1", "temperature"),
    ],
)
def test_faults_show_before_weights_load(flags, words, message, capsys, monkeypatch):
    monkeypatch.delattr(ModelSource, "load_frozen")
    assert main([*words.split(), *flags[:2]]) == 2
    assert message in capsys.readouterr().err


def test_the_gsm8k_recipe(model_folder, capsys):
    write("train.jsonl", [{"question": f"{n} + 1?", "answer": f"It is <<{n}+1>>.\n#### {n + 1}"} for n in range(9)])
    write("test.jsonl", [{"question": "1,000 + 1?", "answer": "So.\n#### 1,001"}] * 2)
    flags = ["--config", str(RECIPE), "--dataset", "train.jsonl", "--eval_dataset", "test.jsonl"]
    flags += ["--max_completion_length", "4"]
    assert main(["grpo", *flags, "--model", str(model_folder), "--max_steps", "1", "--prompts_per_step", "2"]) == 0
    logged = {name: value for line in lines("runs/gsm8k/metrics.jsonl") for name, value in line.items()}
    assert logged["dynamic_sample/resampled"] > 0 and logged["eval_rewards/accuracy/none"] == 0
    capsys.readouterr()
    assert main(["eval", *flags, "--model", "runs/gsm8k", "--baseline", str(model_folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["difference"]["metrics"]["pass@1"]["prompts"] == 2
