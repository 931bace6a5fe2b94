"""Times training until 90% of the demo's held-out replies are exact, in trunkline and in TRL with the same settings.

Both get the same prompts in the same order. After each step whose mean reward reaches `--gate`, the clock is stopped
and the model is scored with trunkline's sampler at temperature 1.
"""

import importlib
import os
import sys
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

import datasets
import torch
from transformers import TrainerCallback

from benchmarks.common import LIBRARIES, PLAIN, apart, clock, parser_for
from trunkline.cli.demo import DEFAULTS, HELD_OUT_ROWS, TRAIN_ROWS
from trunkline.cli.demo_task import is_exact, json_reward, people
from trunkline.model.probe import build_policy
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.sampler import Request, Sampler
from trunkline.types import SamplingSpec

CHUNK = 32
# Every option is set, so that neither library's defaults affect the result.
SETTINGS = {
    "num_generations": 8,
    "temperature": 1.0,
    "beta": 0.0,
    "loss_type": "dapo",
    "scale_rewards": "group",
    "lr_scheduler_type": "linear",
    "max_grad_norm": 1.0,
    "shuffle_dataset": False,
}


class Race(TrainerCallback):
    """Counts the time inside steps, and stops training at the target."""

    def __init__(self, library: str, options: Namespace, held_out: list[dict[str, Any]]) -> None:
        self.library, self.options, self.held_out = library, options, held_out
        self.seconds, self.tokens, self.reached = 0.0, 0.0, False
        self._start, self._sampler = 0.0, list[Sampler]()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = clock()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **given: Any) -> None:
        if "reward" not in logs:
            return
        self.seconds += clock() - self._start
        self.tokens += logs["completions/mean_length"] * DEFAULTS["per_device_train_batch_size"]
        line = f"  {self.library} step {state.global_step}: {self.seconds:.1f} s, reward {logs['reward']:.2f}"
        if logs["reward"] >= self.options.gate:
            exact, scored = self._score(given["model"], given["processing_class"], state.global_step)
            self.reached = exact >= self.options.target * len(self.held_out)
            control.should_training_stop |= self.reached
            line += f", held out {exact} of {scored}"
        print(line, file=sys.__stdout__, flush=True)
        self._start = clock()

    def _score(self, model: Any, tokenizer: Any, step: int) -> tuple[int, int]:
        """Returns the numbers of exact and of scored replies. Stops early if the target is out of reach."""
        self._sampler = self._sampler or [build_sampler(build_policy(model, torch.float32), tokenizer.decode)]
        spec, exact, scored = SamplingSpec(DEFAULTS["max_completion_length"], stop_ids=(tokenizer.eos_token_id,)), 0, 0
        while scored < len(self.held_out) and scored - exact <= (1 - self.options.target) * len(self.held_out):
            rows = self.held_out[scored : scored + CHUNK]
            chats = [row["prompt"] for row in rows]
            prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
            requests = [Request(tuple(ids), 1, (step, at)) for at, ids in enumerate(prompts, scored)]
            for [sample], row in zip(self._sampler[0].sample(requests, spec), rows, strict=True):
                exact += is_exact(tokenizer.decode(sample.target_ids, skip_special_tokens=True), row["person"])
            scored += len(rows)
        return exact, scored


def reward(completions: list[list[dict[str, str]]], person: list[dict[str, Any]], **_: Any) -> list[float]:
    return json_reward(completions, person)


def measure(library: str, options: Namespace) -> str:
    package, (train, held_out) = importlib.import_module(library), people(TRAIN_ROWS, HELD_OUT_ROWS)
    race, rows = Race(library, options, held_out), DEFAULTS["per_device_train_batch_size"]
    batch = {"per_device_train_batch_size": options.batch, "gradient_accumulation_steps": rows // options.batch}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        os.environ["TRUNKLINE_CACHE"] = folder
        own = {"output_dir": folder, "max_steps": options.steps, "seed": options.seed}
        config = package.GRPOConfig(**DEFAULTS | PLAIN | SETTINGS | batch | own)
        trainer = package.GRPOTrainer(
            options.model, reward, args=config, train_dataset=datasets.Dataset.from_list(train), callbacks=[race]
        )
        steps = trainer.train().global_step
    return (
        f"{library} {package.__version__} {'reached' if race.reached else 'did not reach'} {options.target:.0%} in "
        f"{race.seconds:.1f} s: {steps} steps of {race.seconds / steps:.1f} s and {race.tokens / steps:,.0f} "
        "completion tokens"
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", choices=LIBRARIES, help="run one library alone")
    parser.add_argument("--target", type=float, default=0.9, help="the share of exact replies to reach")
    parser.add_argument("--gate", type=float, default=0.7, help="score after steps with at least this mean reward")
    parser.add_argument("--steps", type=int, default=DEFAULTS["max_steps"], help="the length of the schedule")
    parser.add_argument("--batch", type=int, choices=[1, 2, 4, 8, 16, 32], default=8, help="TRL's device batch")
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()
    for library in [options.only] if options.only else LIBRARIES:
        print(apart(measure, library, options), flush=True)


if __name__ == "__main__":
    main()
