"""Runs a whole RLHF pipeline on generated support tickets: SFT, a reward model, GRPO and an evaluation.

Only a third of the SFT demonstrations are helpful, and the preference pairs favour helpful replies. The evaluation
compares the SFT model with the final model. It uses a rule that training never saw, on tickets about new products.
"""

import json
import os
import random
import re
from itertools import product
from pathlib import Path

from trunkline.cli.main import main as trunkline

PRODUCTS = "lamp kettle phone chair desk printer camera watch jacket bicycle mirror radio clock guitar tent blender"
NEW_PRODUCTS = "piano helmet sofa laptop drill oven"
PROBLEMS = ["arrived broken", "stopped working", "never came", "is the wrong colour", "has a crack", "makes a noise"]
HELPFUL = [
    "Sorry about your {}. We will replace it.",
    "We are sorry. A new {} is on its way.",
    "Sorry! We will refund the {}.",
]
UNHELPFUL = ["That is not our problem.", "Read the manual for the {}.", "We are closed today.", "Buy another {}."]


def tickets(products):
    pairs = product(products.split(), PROBLEMS)
    return [{"prompt": f"Customer: My {item} {problem}.\nAgent:", "item": item} for item, problem in pairs]


def helpful(completions, item, **kwargs):
    """Returns 1 for a reply that apologises, names the product and offers a remedy."""
    patterns = [(r"[Ss]orry", rf"\b{name}\b", r"replace|refund|on its way") for name in item]
    return [float(all(re.search(p, text) for p in wanted)) for text, wanted in zip(completions, patterns, strict=True)]


def write_data(folder):
    generator, known = random.Random(0), tickets(PRODUCTS)

    def reply(ticket, kind):
        return " " + generator.choice(kind).format(ticket["item"])

    sets = {
        "demos": [
            {"prompt": t["prompt"], "completion": reply(t, kind)}
            for t in known
            for kind in (HELPFUL, UNHELPFUL, UNHELPFUL)
        ],
        "pairs": [{"prompt": t["prompt"], "chosen": reply(t, HELPFUL), "rejected": reply(t, UNHELPFUL)} for t in known],
        "prompts": known,
        "held_out": tickets(NEW_PRODUCTS),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in sets.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(model="distilbert/distilgpt2", folder="runs/pipeline", steps=(36, 12, 12)):
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise SystemExit("This example ends with trunkline eval, which runs in one process. Start it with python.")
    out = Path(folder)
    write_data(out)

    def run(command, **flags):
        print(f"\ntrunkline {command}", flush=True)
        if code := trunkline([command, *(f"--{name}={value}" for name, value in flags.items())]):
            raise SystemExit(code)

    def train(command, start, data, count, **flags):
        place = {"model": start, "dataset": out / f"{data}.jsonl", "output_dir": out / command}
        run(command, **place, max_steps=count, save_strategy="no", logging_steps=6, **flags)

    train("sft", model, "demos", steps[0], learning_rate=2e-4)
    train(
        "reward",
        out / "sft",
        "pairs",
        steps[1],
        eval_fraction=0.2,
        eval_strategy="steps",
        center_rewards_coefficient=0.01,
    )
    train(
        "grpo",
        out / "sft",
        "prompts",
        steps[2],
        reward_funcs=out / "reward",
        learning_rate=2e-5,
        beta=0.02,
        prompts_per_step=4,
        max_completion_length=16,
    )
    judge = {"dataset": out / "held_out.jsonl", "reward_funcs": f"{__file__}:helpful", "max_completion_length": 16}
    run("eval", model=out / "grpo", baseline=out / "sft", num_generations=4, **judge)


if __name__ == "__main__":
    main()
