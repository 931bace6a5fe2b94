"""Checks whether a run's memory grows with its steps, by training a tiny model for many steps.

python -m benchmarks.long_run [grpo sft ppo dpo] [--steps 2000]
"""

import argparse
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil
import torch
from transformers import TrainerCallback

import trunkline
from tests import runs, tiny

ONLINE = {"max_completion_length": 3, "per_device_train_batch_size": 4}
METHODS = {
    "grpo": ("GRPO", runs.ROWS, ONLINE | {"num_generations": 4}),
    "ppo": ("PPO", runs.ROWS, {"max_completion_length": 3, "per_device_train_batch_size": 2}),
    "sft": ("SFT", [{"text": text} for text in runs.PROMPTS], {"per_device_train_batch_size": 2}),
    "dpo": ("DPO", runs.PAIRS, {"per_device_train_batch_size": 2}),
}


@dataclass(frozen=True)
class Held:
    step: int
    megabytes: float  # resident
    blocks: int  # held by Python's allocator, which includes numbers and strings
    tensors: int
    descriptors: int

    @classmethod
    def now(cls, step: int) -> "Held":
        gc.collect()
        process = psutil.Process()
        tensors = sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())
        return cls(step, process.memory_info().rss / 1e6, sys.getallocatedblocks(), tensors, process.num_fds())


class Census(TrainerCallback):
    """Measures memory after a quarter of the run, when caches have filled, and at its end. Times each quarter."""

    def __init__(self) -> None:
        self.held: list[Held] = []
        self.milliseconds: list[float] = []  # of CPU time per step

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._since = time.process_time()

    def on_step_end(self, args: object, state: object, control: object, **_: object) -> None:
        quarter, rest = divmod(state.global_step, state.max_steps // 4)
        if rest:
            return
        self.milliseconds.append((time.process_time() - self._since) / (state.max_steps // 4) * 1e3)
        if quarter in (1, 4):
            # log_history is meant to grow, so it is left out while the objects are counted.
            history = json.dumps(state.log_history)
            state.log_history.clear()
            self.held.append(Held.now(state.global_step))
            state.log_history += json.loads(history)
        self._since = time.process_time()


def watch(method: str, steps: int, folder: str, callbacks: tuple[TrainerCallback, ...] = ()) -> Census:
    """Trains a run that logs as by default, keeps every completion and saves ten times. Returns its census."""
    name, rows, options = METHODS[method]
    config = getattr(trunkline, f"{name}Config")(
        output_dir=folder, use_cpu=True, max_steps=steps, save_steps=steps // 10, save_total_limit=2, **options
    )
    rewards = {"reward_funcs": runs.spread_reward} if "max_completion_length" in options else {}
    parts = {"train_dataset": rows, "processing_class": tiny.tokenizer(), "callbacks": [census := Census(), *callbacks]}
    getattr(trunkline, f"{name}Trainer")(tiny.model(num_hidden_layers=1), args=config, **parts, **rewards).train()
    return census


def _report(method: str, steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRUNKLINE_CACHE"] = f"{folder}/cache"
        census = watch(method, steps, f"{folder}/run")
    early, late = census.held
    cells = [f"{early.megabytes:.1f} → {late.megabytes:.1f}", f"{late.blocks - early.blocks:+,}"]
    cells += [f"{late.tensors - early.tensors:+}", f"{late.descriptors - early.descriptors:+}"]
    cells += [", ".join(f"{one:.1f}" for one in census.milliseconds)]
    print(f"| {METHODS[method][0]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    print("| Method | Resident MB | Python blocks | Tensors | Open files | CPU ms a step, by quarter |")
    print("|---|---|--:|--:|--:|---|", flush=True)
    for chosen in arguments.methods:  # each has its own process, so that none reuses memory that another freed
        child = multiprocessing.get_context("fork").Process(target=_report, args=(chosen, arguments.steps))
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(child.exitcode)
