"""The workloads, written once for both libraries. `python -m benchmarks.workloads` runs one in this process."""

import importlib
import json
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Solve the problem step by step. End with a line '#### <number>'."}
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    method: str  # as in GRPOTrainer
    rows: Callable[[Rows], Rows]
    batch: int  # rows or completions in a step
    trl_device_batch: int
    options: dict[str, Any]


def _question(row: dict[str, str]) -> dict[str, str]:
    return {"role": "user", "content": row["question"]}


def _answer(row: dict[str, str]) -> dict[str, str]:
    return {"role": "assistant", "content": re.sub(r"<<.*?>>", "", row["answer"])}


def _stem(gsm8k: Rows) -> Rows:
    return [SYSTEM, *(turn(row) for row in gsm8k[:2] for turn in (_question, _answer))]


def _pairs(gsm8k: Rows) -> Rows:
    """The rejected answer is that of another question."""
    return [
        {"prompt": [*_stem(gsm8k), _question(row)], "chosen": [_answer(row)], "rejected": [_answer(other)]}
        for row, other in zip(gsm8k[8:16], gsm8k[16:24], strict=True)
    ]


def finishes_briefly(completions: list[Rows], **_: Any) -> list[float]:
    """The length term keeps any group from being tied."""
    return [("####" in chat[-1]["content"]) - len(chat[-1]["content"]) / 1000 for chat in completions]


_GRPO = {"num_generations": 8, "max_completion_length": 128, "temperature": 1.0, "beta": 0.0, "shuffle_dataset": False}
WORKLOADS = {
    "fewshot": Workload("GRPO", lambda g: [{"prompt": [*_stem(g), _question(r)]} for r in g[8:]], 32, 2, _GRPO),
    "zeroshot": Workload("GRPO", lambda g: [{"prompt": [SYSTEM, _question(r)]} for r in g[8:]], 32, 4, _GRPO),
    "sft": Workload(
        "SFT", lambda g: [{"prompt": [_question(r)], "completion": [_answer(r)]} for r in g[:16]], 16, 2, {}
    ),
    "dpo": Workload("DPO", _pairs, 8, 1, {"beta": 0.1}),
}


def measure(library: str, name: str, steps: int, device_batch: int, gsm8k: Rows) -> dict[str, Any]:
    import datasets
    import torch
    from transformers import TrainerCallback

    workload, package, marks = WORKLOADS[name], importlib.import_module(library), []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRUNKLINE_CACHE"] = folder
        config = getattr(package, f"{workload.method}Config")(
            output_dir=folder,
            max_steps=steps,
            per_device_train_batch_size=device_batch,
            gradient_accumulation_steps=workload.batch // device_batch,
            bf16=False,
            gradient_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **workload.options,
        )
        trainer = getattr(package, f"{workload.method}Trainer")(
            MODEL,
            args=config,
            train_dataset=datasets.Dataset.from_list(workload.rows(gsm8k)),
            callbacks=[Clock()],
            **({"reward_funcs": finishes_briefly} if workload.method == "GRPO" else {}),
        )
        trainer.train()
    history = trainer.state.log_history[:steps]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "version": package.__version__,
        "seconds": (marks[-1] - marks[0]) / steps,
        "peak_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak,
        "tokens": history[-1]["num_tokens"] / steps,
        "split": {key[5:]: sum(e[key] for e in history) / steps for key in history[0] if key.startswith("time/")},
    }


if __name__ == "__main__":
    library, name, steps, batch, rows_file, result_file = sys.argv[1:]
    result = measure(library, name, int(steps), int(batch), json.loads(Path(rows_file).read_text()))
    Path(result_file).write_text(json.dumps(result))
