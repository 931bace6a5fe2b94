"""Runs of models that format 1 built in another way than later releases do.

`rebuilt-1.tar.xz` holds them as commit 9fa7b6f wrote them, with `python -m tests.stored.rebuilt`.
"""

import contextlib
import os
import tarfile
import tempfile
from pathlib import Path

from peft import LoraConfig
from transformers import AutoModelForImageTextToText

import trunkline
from tests import tiny
from tests.stored.programs import COMMON, PAIRS, SAVED, TEXTS

ARCHIVE = Path(__file__).resolve().parent / "rebuilt-1.tar.xz"
ROWS = [{"text": text} for text in TEXTS]
# Name: the model, the trainer, the adapter's targets and the options.
RUNS = {
    "text-only-class": ("qwen3_5", "DPO", None, {}),
    "text-only-class-lora": ("qwen3_5", "DPO", ["q_proj"], {"precompute_ref_log_probs": True}),
    "tower": ("gemma3", "SFT", None, {}),
    "tower-lora": ("gemma3", "DPO", ["q_proj"], {}),
    "experts": ("gpt-oss", "DPO", "all-linear", {}),
    "twins": ("llama", "SFT", ["q_proj"], {}),
}


def trainer_of(name, output_dir, **more):
    model, method, targets, options = RUNS[name]
    return getattr(trunkline, f"{method}Trainer")(
        model,
        args=getattr(trunkline, f"{method}Config")(output_dir, **COMMON | options | more),
        train_dataset=PAIRS if method == "DPO" else ROWS,
        peft_config=targets and LoraConfig(r=2, target_modules=targets),
    )


def store():
    small = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    for family in {model for model, *_ in RUNS.values()}:
        model = tiny.model(family, **small | (heads if family == "qwen3_5" else {}))
        if family == "qwen3_5":
            model.config.vision_config.patch_size = 2
            model = AutoModelForImageTextToText.from_config(model.config)
        if family == "llama":
            model.lm_head.weight.data[250:] = model.lm_head.weight.data[tiny.EOS]
        model.save_pretrained(family)
        tiny.tokenizer().save_pretrained(family)
    for name in RUNS:
        trainer_of(name, name).train()
    archive(ARCHIVE, sorted({model for model, *_ in RUNS.values()}), RUNS)


def archive(file, models, runs):
    with tarfile.open(file, "x:xz") as tar:
        wanted = [f"{name}/{part}" for name in runs for part in (f"checkpoint-{SAVED}", "metrics.jsonl")]
        for path in [*models, *wanted]:
            tar.add(path, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["TRUNKLINE_CACHE"] = "cache"
        store()
