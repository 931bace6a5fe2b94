"""Runs in bfloat16, whose frozen weights format 1 held in float32.

`half-1.tar.xz` holds them as commit 9fa7b6f wrote them, with `python -m tests.stored.half`.
"""

import contextlib
import os
import tempfile
from pathlib import Path

from peft import LoraConfig

import trunkline
from tests import tiny
from tests.stored.programs import COMMON, PAIRS
from tests.stored.rebuilt import archive

ARCHIVE = Path(__file__).resolve().parent / "half-1.tar.xz"
# Name: the type that the model is stored in, the adapter's targets and the options.
RUNS = {
    "adapter": ("bfloat16", ["q_proj"], {}),
    "adapter-precomputed": ("float16", ["q_proj"], {"precompute_ref_log_probs": True}),
    "reference": ("bfloat16", None, {"ref_model": "bfloat16"}),
    "trunk-precomputed": ("bfloat16", None, {"num_layers_unfrozen": 1, "precompute_ref_log_probs": True}),
}


def trainer_of(name, output_dir):
    model, targets, options = RUNS[name]
    config = trunkline.DPOConfig(output_dir, bf16=True, **COMMON | options)
    adapter = targets and LoraConfig(r=2, target_modules=targets)
    return trunkline.DPOTrainer(model, args=config, train_dataset=PAIRS, peft_config=adapter)


def store():
    model = tiny.model(hidden_size=8, intermediate_size=8, num_attention_heads=2)
    for folder, cast in (("float16", model.half), ("bfloat16", model.bfloat16)):
        cast().save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    for name in RUNS:
        trainer_of(name, name).train()
    archive(ARCHIVE, ["bfloat16", "float16"], RUNS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["TRUNKLINE_CACHE"] = "cache"
        store()
