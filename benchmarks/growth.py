"""Measures a GRPO step's time and peak memory at a base size, and with each of four dimensions ten times as large.

Prompts are random words and every completion runs to its limit. Each size has its own process, in which AdamW's
moments exist before the first step, so that one step reaches the peak of a longer run.
"""

import json
import os
import random
import tempfile
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.common import PLAIN, apart, parser_for, print_row
from trunkline import GRPOConfig, GRPOTrainer


@dataclass(frozen=True)
class Size:
    prompt: int = 128
    completion: int = 32
    group: int = 4
    prompts: int = 2


class AllocateMoments(TrainerCallback):
    def on_train_begin(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        optimizer.zero_grad()


def random_prompts(model: str, count: int, length: int) -> list[dict[str, str]]:
    tokenizer, generator = AutoTokenizer.from_pretrained(model), random.Random(0)
    pieces = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    words = [piece for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()] or list("abcdefgh")
    texts = ["".join(generator.choices(words, k=length)) for _ in range(count)]
    return [{"prompt": tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:length])} for text in texts]


def never_tied(completions: list[str], **_: Any) -> list[float]:
    return [float(at) for at in range(len(completions))]


def measure(model: str, size: Size, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRUNKLINE_CACHE"] = folder
        config = GRPOConfig(
            folder,
            max_steps=steps,
            num_generations=size.group,
            per_device_train_batch_size=size.prompts * size.group,
            max_completion_length=size.completion,
            min_new_tokens=size.completion,
            **PLAIN,
        )
        rows = random_prompts(model, steps * size.prompts, size.prompt)
        trainer = GRPOTrainer(model, never_tied, config, rows, callbacks=[AllocateMoments()])
        peak = trainer.train().metrics["perf/peak_memory_gb"]
        budget = json.loads((Path(folder) / "run_config.json").read_text())["max_tokens_per_microbatch"]
    history = trainer.state.log_history[:steps]
    return {name: fmean(entry[name] for entry in history) for name in history[0]} | {"peak": peak, "budget": budget}


def main() -> None:
    parser, dimensions = parser_for(__doc__), [field.name for field in fields(Size)]
    parser.add_argument("--only", nargs="+", choices=["base", *dimensions], default=["base", *dimensions])
    for name in dimensions:
        parser.add_argument(f"--{name}", type=int, default=getattr(Size, name), help="its value in the base size")
    parser.add_argument("--factor", type=int, default=10)
    parser.add_argument("--steps", type=int, default=1, help="steps to time")
    options = parser.parse_args()
    base = Size(*(getattr(options, name) for name in dimensions))
    columns = ["Step", "Sampling", "Update", "Tokens computed", "ms a token", "Token budget", "Peak memory"]
    print_row("Prompt", "Completion", "Group", "Prompts", *columns, header=True)
    for name in options.only:
        size = base if name == "base" else replace(base, **{name: options.factor * getattr(base, name)})
        got = apart(measure, options.model, size, options.steps)
        times = [f"{got[key]:.1f} s" for key in ("step_time", "time/sample", "time/update")]
        tokens = got["perf/tokens_computed"]
        costs = f"{tokens:,.0f}", f"{1000 * got['step_time'] / tokens:.1f}", f"{got['budget']:,}"
        print_row(*vars(size).values(), *times, *costs, f"{got['peak']:.1f} GB")


if __name__ == "__main__":
    main()
