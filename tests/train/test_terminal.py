import io
import logging
import re
import sys
from pathlib import Path

import pytest
from peft import LoraConfig

from tests import tiny
from tests.runs import PAIRS, ROWS, grpo, lines, preference, sft
from trunkline.cli.main import main

HOSTILE = "\x1b[2J\x1b]0;title\x07[bold red]x[/nothing]\r\u202e\nstep 9/9  loss 0"


class Screen(io.StringIO):
    def isatty(self):
        return True


def plan(said):
    text = said().rpartition("Trainer:\n")[2]
    return dict(re.findall(r"^  (\w+) +(.*)$", text.partition("\n  output")[0], re.MULTILINE))


def test_the_plan(said):
    model = tiny.model()
    weights = sum(weight.numel() for weight in model.parameters())
    rows = [*ROWS, {"prompt": "long " * 20}]
    options = {"max_prompt_length": 40, "truncation_strategy": "delete", "max_tokens_per_microbatch": 1000}
    grpo(model, rows=rows, num_iterations=2, **options).train()
    assert plan(said) == {
        "model": f"LlamaForCausalLM, {weights / 1000:.1f}K weights, all trained",
        "device": "cpu, float32",
        "path": "fast: a prefix tree, up to 1,000 tokens a pass",
        "sampler": "fast: built in, on the tree",
        "rows": "6 used, 1 dropped",
        "update": "8 completions (2 prompts x 4); a rollout feeds 2 updates",
        "steps": "2",
    }


def test_the_plan_names_a_fallback_and_an_adapter(said):
    grpo(tiny.model("bloom"), peft_config=LoraConfig(r=2), max_steps=1).train()
    shown = plan(said)
    assert shown["path"].startswith("fallback") and shown["sampler"].startswith("fallback")
    assert shown["model"].endswith(f", {2 * 2 * (32 + 96)} trained")


def test_a_resumed_plan_gives_the_stored_size(said):
    preference("DPO", PAIRS, per_device_train_batch_size=3, max_steps=1, save_strategy="steps").train()
    preference("DPO", PAIRS, per_device_train_batch_size=1, max_steps=2).train(resume_from_checkpoint=True)
    assert plan(said)["update"] == "3 rows"


def test_piped_output_is_plain_lines_with_the_time_left(model_folder, capfd):
    grpo(model_folder, max_steps=3, save_strategy="steps").train()
    shown = capfd.readouterr().err
    assert not re.search("[\x1b\r]", shown)
    for line in lines("out/metrics.jsonl"):
        left = r"  \d+:\d\d:\d\d left" * (line["step"] < 3)
        assert re.search(rf"^step {line['step']}/3  loss \S+  reward {line['reward']:.4g}  .*\d{left}$", shown, re.M)


@pytest.mark.parametrize("stream", [io.StringIO, Screen])
def test_prompts_and_completions_stay_text(stream, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "stderr", screen := stream())
    grpo(rows=[{"prompt": HOSTILE}] * 2, log_completions=True).train()
    shown = screen.getvalue()
    assert r"  | \x1b[2J\x1b]0;title\x07[bold red]x[/nothing]\r\u202e" in shown and "  | step 9/9" in shown
    assert not re.search("\x1b\\[2J|\x1b]|\x07|\u202e|\nstep 9", shown)
    assert shown.count("completion (reward") == 16 and ("━" in shown) == (stream is Screen)


def test_a_chat_is_shown_turn_by_turn(capsys):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    grpo(rows=[{"prompt": chat}], log_completions=True, num_completions_to_print=1, max_steps=1).train()
    first, shown = lines("out/completions.jsonl")[0], capsys.readouterr().err
    assert "  prompt\n  | system: Be brief.\n  | user: Why?\n" in shown
    assert f"completion (reward {first['reward']:.4g}  advantage {first['advantage']:.4g}" in shown


def test_the_last_lines_say_where_the_model_is(model_folder, said):
    sft([{"text": "Rain is wet."}]).train()
    assert said().endswith("The trained weights are in trainer.model. save_model() writes them to out.")
    sft([{"text": "Rain is wet."}], output_dir="kept", save_strategy="steps").train()
    assert said().splitlines()[-3] == "The model is in kept/checkpoint-1."

    with open("rows.txt", "w") as file:
        file.write("Rain is wet.\n")
    assert main(["sft", "--model", str(model_folder), "--dataset", "rows.txt", "--output_dir", "it's; here"]) == 0
    assert said().splitlines()[-4:] == [
        "The report is it's; here/report.html.",
        "The model is in it's; here.",
        """  Load it: transformers.AutoModelForCausalLM.from_pretrained("it's; here")""",
        """  Try it:  trunkline chat 'it'"'"'s; here'""",
    ]


def test_the_first_step_gets_a_line_and_the_last_ones_reach_the_terminal_and_the_card(capsys):
    (trainer := grpo(max_steps=5, logging_steps=3, log_completions=True)).train()
    trainer.save_model()
    shown = dict(re.findall(r"^step (\d)/5 .* reward (\S+)", capsys.readouterr().err, re.MULTILINE))
    last = f"{sum(line['reward'] for line in lines('out/metrics.jsonl')[3:]) / 2:.4g}"
    assert list(shown) == ["1", "3", "5"] and shown["5"] == last
    assert f"| reward | {last} |" in Path("out/README.md").read_text()


def test_a_new_score_head_gets_a_notice_and_no_table(model_folder, said, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    preference("Reward", model=model_folder)
    assert "score starts at random" in said() and "LOAD REPORT" not in caplog.text
