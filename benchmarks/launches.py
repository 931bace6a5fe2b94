"""Counts the kernel launches, host syncs and copies of a decoding step, a training pass and an optimizer step.

It runs a small random Llama on the test suite's simulated GPU, so it needs no card and measures no time. A launch is
an aten operation other than a view. The counts grow with the layers, and do not depend on the model's width.
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from transformers import TrainerCallback

import trunkline
from benchmarks.common import print_row
from tests import tiny
from tests.device.simulated import simulated
from tests.device.state import Counts, Device
from trunkline.model.probe import build_policy
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.sampler import Sequence
from trunkline.types import SamplingSpec

COLUMNS = ("launches", "replayed", "syncs", "uploads", "downloads")
METHODS = ("SFT", "DPO", "GRPO")
ROWS, DECODED = 16, 64


class SecondStep(TrainerCallback):
    """Counts the second optimizer step, since the first also creates the optimizer's state."""

    def __init__(self, device: Device) -> None:
        self.device, self._open = device, ExitStack()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 1:
            self.counts: Counts = self._open.enter_context(self.device.counting())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._open.close()


def optimizer_step(kind: str, method: str, layers: int, length: int, passes: int, **options: Any) -> Counts:
    """Trains on `ROWS` rows or completions with prompts of `length` tokens, in about `passes` micro-batches."""
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcdefgh"), length)) for _ in range(ROWS)]
    replies = {"SFT": {"completion": " Yes."}, "DPO": {"chosen": " Yes.", "rejected": " No."}, "GRPO": {}}[method]
    options |= {"max_steps": 2, "save_strategy": "no", "per_device_train_batch_size": ROWS}
    arguments: dict[str, Any] = {"train_dataset": [{"prompt": text} | replies for text in texts]}
    tokens = ROWS * (length + 10)
    if method == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
        arguments["reward_funcs"], tokens = _alternating_reward, tokens // 2
    with tempfile.TemporaryDirectory() as folder, simulated(kind) as device:
        args = getattr(trunkline, f"{method}Config")(folder, max_tokens_per_microbatch=tokens // passes, **options)
        arguments |= {"processing_class": tiny.tokenizer(), "callbacks": [step := SecondStep(device)]}
        getattr(trunkline, f"{method}Trainer")(tiny.model(num_hidden_layers=layers), args=args, **arguments).train()
    return step.counts


def _alternating_reward(completions: list[str], **_: Any) -> list[float]:
    return [at % 2 for at in range(len(completions))]


def decoding(kind: str, layers: int, length: int, tokens: int) -> Counts:
    """Samples `tokens` tokens after each of `ROWS` prompts, with a sampler that has done so before."""
    prompts = np.random.default_rng(0).integers(4, tiny.VOCABULARY, (ROWS, length)).tolist()
    with simulated(kind) as device:
        policy = build_policy(tiny.model(num_hidden_layers=layers).to(device.device))
        sampler = build_sampler(policy, lambda _: "", None)
        for _ in range(2):
            with device.counting() as counts, sampler.open(SamplingSpec(tokens)) as stream, stream.running():
                for at, ids in enumerate(prompts):
                    stream.submit([Sequence(tuple(ids), np.random.default_rng(at))])
                while stream.ready:
                    stream.step()
    return counts


def measurements(kind: str, layers: int, length: int) -> Iterator[tuple[str, Counts, Counts, int]]:
    """Yields the name of some work, the counts of two runs, and how many more times the second run did that work."""
    short, long = (decoding(kind, layers, length, tokens) for tokens in (DECODED // 2 + 1, DECODED + 1))
    yield "a decoding step", short, long, DECODED // 2
    for method in METHODS:
        one, four = (optimizer_step(kind, method, layers, length, passes) for passes in (1, 4))
        yield f"{method}: a step of 1 pass", Counts(), one, 1
        yield f"{method}: a step of 4 passes", Counts(), four, 1
        yield f"{method}: each further pass", one, four, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "mps"), default="cuda", help="the device to simulate")
    parser.add_argument("--layers", type=int, default=4, help="the number of the model's layers")
    parser.add_argument("--length", type=int, default=100, help="tokens in a prompt, at most 400")
    parser.add_argument("--lines", choices=COLUMNS, help="also list the source lines behind this column")
    args = parser.parse_args()
    logging.getLogger("trunkline").setLevel(logging.WARNING)
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):  # the trainers' progress
        results = list(measurements(args.device, args.layers, args.length))
    print_row(args.device, *COLUMNS, *["lines"] * bool(args.lines), header=True)
    for name, fewer, more, times in results:
        cells = [f"{(more.totals()[column] - fewer.totals()[column]) / times:.1f}" for column in COLUMNS]
        if args.lines:
            lines = (getattr(more, args.lines) - getattr(fewer, args.lines)).most_common(8)
            cells.append(", ".join(f"{line} ({number / times:.3g})" for line, number in lines))
        print_row(name, *(cell.removesuffix(".0") for cell in cells))


if __name__ == "__main__":
    main()
