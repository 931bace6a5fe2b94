"""TRL's command lines and YAML files, with `trl` changed to `trunkline`."""

import json
import os
import shlex
from pathlib import Path

import pytest
import trl
from accelerate.commands.launch import launch_command_parser
from transformers import AutoModelForSequenceClassification

from tests import tiny
from tests.runs import PAIRS, ROWS, lines
from trunkline import DatasetMixtureConfig, SFTConfig, get_dataset
from trunkline.cli.flags import parse
from trunkline.cli.inputs import Inputs
from trunkline.cli.launch import PRESETS
from trunkline.cli.main import main

CHATS = [
    {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "Yes"}]} for n in range(8)
]
SFT_RECIPE = """
env:
  RECIPE_PROJECT: mine
  RECIPE_THREADS: 4
# Model arguments
model_name_or_path: {model}
model_revision: main
torch_dtype: float32
attn_implementation: sdpa
trust_remote_code: false
use_peft: true
lora_r: 4
lora_alpha: 16
lora_target_modules: all-linear
lora_task_type: CAUSAL_LM
use_rslora: true
use_dora: true

# Data training arguments
datasets:
  - path: json
    data_files: chats.jsonl
    columns: [messages]
    fraction: 2
  - path: json
    data_files: more.jsonl
    split: train[:3]
    fraction: 1
test_split_size: 0.25
dataset_num_proc: 12

# SFT trainer config
bf16: false
do_eval: true
eval_strategy: epoch
gradient_accumulation_steps: 2
gradient_checkpointing: true
gradient_checkpointing_kwargs:
  use_reentrant: False
hub_model_id: tiny-sft
hub_strategy: every_save
learning_rate: 2.0e-05
log_level: info
logging_steps: 5
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs:
  min_lr_rate: 0.1
max_seq_length: 2048
max_steps: -1
num_train_epochs: 1
output_dir: data/tiny-sft
overwrite_output_dir: true
per_device_eval_batch_size: 8
per_device_train_batch_size: 2
push_to_hub: false
report_to:
- none
save_strategy: "no"
seed: 42
use_liger_kernel: true
warmup_ratio: 0.1
num_processes: 1
"""


def write(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    write("chats.jsonl", [row | {"source": "a"} for row in CHATS])
    write("more.jsonl", [{"messages": row["messages"] * 2} for row in CHATS])


def test_an_sft_recipe_with_a_mixture_and_variables(model_folder, said):
    Path("sft.yaml").write_text(SFT_RECIPE.format(model=model_folder))
    assert main(["sft", "--config", "sft.yaml", "--use_cpu"]) == 0
    assert (os.environ["RECIPE_PROJECT"], os.environ["RECIPE_THREADS"]) == ("mine", "4")
    adapter = json.loads(Path("data/tiny-sft/adapter_config.json").read_text())
    assert [adapter[name] for name in ("r", "use_rslora", "use_dora", "task_type")] == [4, True, True, "CAUSAL_LM"]
    assert "keeps the first 6 of 8 rows" in said() and "keeps the first 3 of 3 rows" in said()
    steps = lines("data/tiny-sft/metrics.jsonl")  # 9 rows, of which 3 are held out
    assert len(steps) == 2 and "eval_loss" in steps[-1]


@pytest.mark.parametrize("fractions", [(None, None), (0.7, 0.2), (1, 3), (0, 1)])
def test_a_mixture_has_trls_rows(fractions):
    entries = [
        {"path": "json", "data_files": file, "columns": ["messages"], "fraction": fraction}
        for file, fraction in zip(("chats.jsonl", "more.jsonl"), fractions, strict=True)
    ]
    ours = get_dataset(DatasetMixtureConfig(datasets=entries))["train"]
    assert list(ours) == list(trl.get_dataset(trl.DatasetMixtureConfig(datasets=list(entries)))["train"])
    first, second = (get_dataset(DatasetMixtureConfig(entries, test_split_size=2))["test"] for _ in range(2))
    assert len(first) == 2 and list(first) == list(second)


@pytest.mark.parametrize("command", ["dpo", "kto", "reward"])
def test_evaluation_takes_the_test_split_of_dataset_name(command, model_folder, said):
    write("pairs/main/train_prefs.jsonl", PAIRS[:3])
    write("pairs/main/held.jsonl", PAIRS[3:])
    line = f"""{command} --model_name_or_path {model_folder} --dataset_name pairs --dataset_config main
        --dataset_train_split train_prefs --dataset_test_split held --eval_strategy steps --eval_steps 1 --max_steps 1
        --output_dir out --no_remove_unused_columns --use_cpu --label_smoothing_factor 0.0 --ignore_bias_buffers
        --use_peft --lora_r 2 --lora_target_modules .*q_proj --lora_task_type CAUSAL_LM --label_names labels"""
    assert main(shlex.split(line)) == 0
    assert "eval_loss" in lines("out/metrics.jsonl")[0] and "reading the held split" in said()


def test_a_folder_with_no_splits_is_not_its_own_evaluation_set(model_folder, capsys):
    write("whole/rows.jsonl", CHATS)
    assert main(["check", "sft", "--model", str(model_folder), "--dataset", "whole", "--eval_strategy", "epoch"]) == 2
    assert "has no 'test' split" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["grpo", "rloo"])
def test_trls_rewards_by_name_by_path_and_as_a_model(command, model_folder):
    AutoModelForSequenceClassification.from_config(tiny.model(num_labels=1).config).save_pretrained("scorer")
    tiny.tokenizer().save_pretrained("scorer")
    write("prompts.jsonl", ROWS)
    Path(f"{command}_lib").mkdir()
    Path(f"{command}_lib/rewards.py").write_text("def one(completions, **_):\n    return [1.0] * len(completions)")
    line = f"""{command} --model_name_or_path {model_folder} --dataset_name prompts.jsonl --output_dir out --use_cpu
        --reward_funcs trl.rewards.think_format_reward get_soft_overlong_punishment {command}_lib.rewards.one
        --reward_model_name_or_path scorer --reward_weights 2 0 1 10 --max_steps 1 --max_completion_length 4"""
    assert main(shlex.split(line)) == 0
    [step] = lines("out/metrics.jsonl")
    assert step["reward"] == pytest.approx(2 * step["rewards/scorer/mean"] + 10)
    assert step["rewards/think_format_reward/mean"] == step["rewards/soft_overlong_punishment_reward/mean"] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env: [A]", "env must hold one variable per line"),
        ("dataset: x\ndatasets: [{path: y}]", "dataset and datasets are both given"),
        ("datasets: [{pth: y}]", "Did you mean 'path'"),
        ("datasets: [y]", "write each entry as"),
        ("datasets: [{path: y, fraction: 1}, {path: z}]", "every entry a fraction or none"),
        ("datasets: [{path: json, data_files: lost.jsonl}]", "'json' cannot be loaded"),
        ("datasets: [{path: y}]\ndataset_streaming: true", "do not apply to datasets"),
        ("dataset: x\nstreaming: true", "use dataset_streaming"),
        ("dataset: x\ndataset_mixer: {a: 1.0}", "write the mixture as datasets"),
        (
            "dataset: x\ndtype: float16\nmodel_init_kwargs: {dtype: auto}",
            "dtype is 'float16', but model_init_kwargs sets it",
        ),
        ("dataset: x\nmax_length: 5\nmax_seq_length: 6", "another name for max_length"),
        ("dataset: x\nuse_dora: true", "use_dora is set, but use_peft is not"),
        ("dataset: x\nuse_peft: true\nlora_task_type: SEQ_CLS", "is for trunkline reward"),
        ("dataset: x\naverage_tokens_across_devices: no", "a mean over the whole batch"),
        ("dataset: x\nnum_processes: 4", "Take num_processes out of run.yaml, and run:\n  torchrun --nproc-per-node 4"),
    ],
)
def test_a_fault_in_a_recipe(text, message, capsys):
    Path("run.yaml").write_text(f"model: m\n{text}")
    assert main(["sft", "--config", "run.yaml"]) == 2
    assert message in capsys.readouterr().err


def test_use_peft_false_turns_a_recipes_lora_off():
    Path("run.yaml").write_text("model: m\ndataset: d\nuse_peft: true\nlora_r: 4")
    assert parse(["--config", "run.yaml", "--use_peft", "false"], "sft", "", [Inputs])[0].peft_config() is None


def suggested(flags, capsys):
    assert main(["sft", "--model", "my model", "--dataset", "a", "b", *flags, "--hub_token", "sesame"]) == 2
    error = capsys.readouterr().err
    assert "sesame" not in error
    return shlex.split(error.splitlines()[-1])


@pytest.mark.parametrize(
    "preset", sorted(path.stem for path in Path(trl.__path__[0]).glob("accelerate_configs/*.yaml"))
)
def test_a_named_accelerate_config_gives_a_line_with_that_engine(preset, capsys):
    words = suggested(["--accelerate_config", preset], capsys)
    start = [] if preset == "single_gpu" else ["torchrun", "--nproc-per-node", "8", "-m"]
    assert words[: len(start) + 2] == [*start, "trunkline", "sft"] and preset in PRESETS
    inputs, config = parse(words[len(start) + 2 :], "sft", "", [Inputs, SFTConfig])
    assert (inputs.model, inputs.dataset, config.bf16) == ("my model", ["a", "b"], True)
    plan = config.requested_strategy()
    assert (plan and plan.name[:4]) == {"fsdp": "FSDP", "zero": "ZeRO"}.get(preset[:4])
    assert not preset.startswith("zero") or plan.stage == int(preset[-1])


def test_other_launcher_flags_give_a_line_that_accelerate_takes(capsys):
    words = suggested(["--accelerate_config", "mine.yaml", "--num-processes", "2", "--fsdp_version", "2"], capsys)
    launch = launch_command_parser().parse_args(words[2:])
    assert words[:2] == ["accelerate", "launch"] and launch.module and launch.training_script == "trunkline"
    assert (launch.config_file, launch.num_processes, launch.fsdp_version) == ("mine.yaml", 2, "2")
    assert launch.training_script_args[:6] == ["sft", "--model", "my model", "--dataset", "a", "b"]
