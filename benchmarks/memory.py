"""Compares the peak memory that `trunkline check` predicts with the peak of the same command's run in a new process.

    python -m benchmarks.memory [CASE ...]

The peak is the process's resident size on a CPU, and allocated memory on a GPU. Rows are random words.
"""

import argparse
import contextlib
import io
import json
import random
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.common import MODEL, apart, peak_gb, print_row
from trunkline.cli.main import main as trunkline

WORDS = 200  # how many of a tokenizer's words the rows are made from


def _shape(kind: str, width: int, inner: int, layers: int, heads: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return {"model_type": kind, "num_attention_heads": heads, **sizes, **more}


SHAPES = {
    "llama": _shape("llama", 512, 2048, 12, 8, 16000, num_key_value_heads=2),
    "qwen3": _shape("qwen3", 512, 1536, 12, 8, 32000, num_key_value_heads=4, head_dim=128, tie_word_embeddings=True),
    "narrow": _shape("llama", 128, 512, 32, 4, 4000, num_key_value_heads=4),
    "experts": _shape(
        "qwen3_moe", 384, 1024, 8, 6, 8000, num_key_value_heads=2, num_experts=16, num_experts_per_tok=2,
        moe_intermediate_size=256,
    ),
    "neox": _shape("gpt_neox", 640, 2560, 8, 10, 12000),
    "gemma3": _shape("gemma3_text", 384, 2048, 10, 4, 64000, num_key_value_heads=1, head_dim=128, sliding_window=128),
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    model: str  # a key of `SHAPES`, or a Hub name
    command: str
    prompt: int  # tokens
    reply: int = 0
    stored: torch.dtype = torch.float32


_GROUPS = "--num_generations 8 --per_device_train_batch_size"
CASES = {
    "sft": Case(MODEL, "sft --per_device_train_batch_size 4", 50, 350),
    "sft-lora": Case(MODEL, "sft --use_peft --per_device_train_batch_size 4", 50, 350),
    "sft-checkpointing": Case("llama", "sft --gradient_checkpointing", 100, 400),
    "sft-small": Case("llama", "sft --per_device_train_batch_size 2", 20, 100),
    "dpo": Case("qwen3", "dpo --per_device_train_batch_size 4", 200, 200),
    "grpo": Case("qwen3", f"grpo {_GROUPS} 32 --max_completion_length 48 --beta 0.04", 200),
    "sft-bf16": Case("narrow", "sft --bf16", 100, 400, torch.bfloat16),
    "reward-lora": Case("neox", "reward --use_peft --per_device_train_batch_size 4", 100, 200),
    "dpo-lora-checkpointing": Case("gemma3", "dpo --use_peft --gradient_checkpointing", 100, 200),
    # The memory plan was not tuned on these cases.
    "sft-experts": Case("experts", "sft --optim adafactor", 100, 400),
    "kto-checkpointing": Case("neox", "kto --gradient_checkpointing --per_device_train_batch_size 4", 100, 200),
    "ppo-top-blocks": Case("llama", "ppo --num_layers_unfrozen 4 --max_completion_length 32", 300),
    "sft-lora-bf16": Case("narrow", "sft --use_peft --lora_target_modules all-linear --bf16", 100, 300, torch.bfloat16),
}


def write_model(shape: str, folder: Path, stored: torch.dtype) -> None:
    names = ["<pad>", "<end>", *(f"w{number}" for number in range(WORDS))]
    words = Tokenizer(models.WordLevel({name: at for at, name in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>").save_pretrained(folder)
    config = AutoConfig.for_model(**SHAPES[shape], pad_token_id=0, bos_token_id=None, eos_token_id=1)
    AutoModelForCausalLM.from_config(config, dtype=stored).save_pretrained(folder)


def write_rows(case: Case, model: str, file: Path) -> None:
    vocabulary, draw = AutoTokenizer.from_pretrained(model).get_vocab(), random.Random(0)
    words = sorted(word.removeprefix("Ġ") for word in vocabulary if re.fullmatch(r"w\d+|Ġ[a-z]{4,}", word))[:WORDS]

    def text(tokens: int) -> str:
        return "".join(f" {word}" for word in draw.choices(words, k=draw.randint(tokens * 3 // 4, tokens)))

    replies = [] if not case.reply else ["completion"] if case.command.startswith("sft") else ["chosen", "rejected"]
    rows = ({"prompt": text(case.prompt), **{name: text(case.reply) for name in replies}} for _ in range(32))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 17 / 17 for ids in completion_ids]


def planned_and_measured(words: list[str]) -> tuple[float, float, float]:
    """Returns, in GB, the plan's peak, the part of it that is the process's own, and the run's peak."""
    with contextlib.redirect_stdout(shown := io.StringIO()), contextlib.redirect_stderr(shown):
        failed = trunkline(["check", *words]) or trunkline(words)
    if failed:
        raise RuntimeError(shown.getvalue())
    [peak], [own] = (re.findall(rf"{label} +([\d.]+)", shown.getvalue()) for label in ("It needs", "process itself"))
    return float(peak), float(own), peak_gb()


def measure(case: Case) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = str(folder / "model") if case.model in SHAPES else case.model
        if case.model in SHAPES:
            write_model(case.model, Path(model), case.stored)
        write_rows(case, model, folder / "rows.jsonl")
        words = [*case.command.split(), "--model", model, "--dataset", str(folder / "rows.jsonl")]
        words += ["--output_dir", str(folder / "out"), "--max_steps", "2", "--save_strategy", "no"]
        return apart(planned_and_measured, words + ([] if case.reply else ["--reward_funcs", f"{__file__}:reward"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    print_row("Case", "Model", "Process alone, GB", "Planned, GB", "Measured, GB", "Error", header=True)
    for name in names:
        planned, own, measured = measure(CASES[name])
        figures = (f"{size:.2f}" for size in (own, planned, measured))
        print_row(name, Path(CASES[name].model).name, *figures, f"{planned / measured - 1:+.0%}")


if __name__ == "__main__":
    main()
