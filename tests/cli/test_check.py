import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import naive, tiny
from tests.runs import sft
from trunkline.cli.main import main

ROWS = [
    {"instruction": "Add", "input": "", "output": "Four\x1b[2J"},
    {"instruction": "Add", "input": "", "output": "Four\x1b[2J"},
    {"instruction": "Tell", "input": "", "output": "long " * 30},
    {"instruction": "long " * 30, "input": "", "output": "Yes"},
]


@pytest.fixture
def flags():
    tiny.model().config.save_pretrained("weightless")
    tiny.tokenizer().save_pretrained("weightless")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    Path("held.csv").write_text("question,answer\nTell,Another answer\nNew,One\n")
    return ["--model", "weightless", "--dataset", "rows.jsonl"]


def test_check_sft_shows_what_training_then_reports(flags, model_folder, capsys, said):
    flags += ["--eval_dataset", "held.csv", "--max_length", "64", "--max_steps", "2", "--output_dir", "run"]
    assert main(["check", "sft", *flags]) == 0
    shown = capsys.readouterr().out
    counts = [
        "3 of 4 rows used",
        "1 cut to max_length=64 (rows.jsonl, line 3)",
        "too long for max_length=64 (rows.jsonl, line 4)",
        "1 repeated from an earlier row, and kept (rows.jsonl, line 2)",
        "1 with a prompt or text that is also in rows.jsonl (held.csv, line 2)",
    ]
    assert all(count in shown for count in counts), shown
    assert (
        "<|start|>assistant\n⟦Four\\x1b[2J<|end|>\n⟧" in shown and "alpaca" in shown.lower() and "longest 175" in shown
    )
    assert not Path("run").exists()

    assert main(["sft", *flags, "--model", str(model_folder)]) == 0
    assert all(count in said() for count in counts)
    trainer = sft("rows.jsonl", max_length=64, max_steps=2)
    trainer.train()
    assert torch.equal(naive.weights(AutoModelForCausalLM.from_pretrained("run")), naive.weights(trainer.model))


def test_check_grpo_shows_the_prompt_and_what_rewards_get(flags, capsys):
    assert main(["check", "grpo", *flags, "--dataset", "held.csv", "--max_completion_length", "9", "--show", "9"]) == 0
    shown = capsys.readouterr().out
    assert "user\nNew<|end|>\n<|start|>assistant\n⟦" in shown and "'solution': 'One'" in shown


def test_bad_rows_stop_it_or_are_listed(flags, capsys):
    with Path("rows.jsonl").open("a") as file:
        file.write('{"instruction": \n' + json.dumps({"text": "x" * 600}))
    assert main(["check", "sft", *flags]) == 2 and "rows.jsonl, line 5" in capsys.readouterr().err
    for _ in ("tokenised", "cached"):
        assert main(["check", "sft", *flags, "--skip_bad_rows"]) == 0
        shown = capsys.readouterr().out
        assert (
            "4 of 6 rows used" in shown
            and "2 skipped" in shown
            and "line 5" in shown
            and "line 6: the row has 601" in shown
        )
