"""GRPO written on trunkline.Engine. It teaches a small model to answer in JSON, as `trunkline demo` does.

python examples/grpo_from_scratch.py [MODEL] [STEPS]
"""

import sys

import numpy as np

import trunkline
from trunkline.cli.demo_task import json_reward, people

PROMPTS_PER_STEP, GROUP_SIZE, MAX_NEW_TOKENS = 4, 8, 40


def score(group, row):
    replies = [[{"role": "assistant", "content": sample.text}] for sample in group]
    return json_reward(replies, [row["person"]] * len(group))


def grpo_step(engine, rows):
    """Samples a group for each row, takes one optimizer step, and returns the mean reward."""
    groups = engine.sample([row["prompt"] for row in rows], n=GROUP_SIZE, max_new_tokens=MAX_NEW_TOKENS)
    rewards = np.array([score(group, row) for group, row in zip(groups, rows, strict=True)])  # [prompts, group]

    # A completion's advantage is how far its reward lies above those of its own group.
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    advantages = (centred / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4)).ravel()
    samples = [sample for group in groups for sample in group]
    tokens = sum(len(sample.targets) for sample in samples)

    # Each rollout is used once, so PPO's ratio is 1, nothing is clipped, and the policy gradient is what remains.
    def loss(batch):
        return -(batch.per_sample(advantages) * batch.sum_by_sample(batch.logprobs)).sum() / tokens

    engine.forward_backward(samples, loss)
    engine.optim_step()
    return rewards.mean()


def exact_share(engine, rows):
    groups = engine.sample([row["prompt"] for row in rows], max_new_tokens=MAX_NEW_TOKENS)
    return np.mean([score(group, row) == [1.0] for group, row in zip(groups, rows, strict=True)])


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=20):
    engine = trunkline.Engine(model, learning_rate=2e-5, max_steps=int(steps), keep_reference=False)
    train, held_out = people(PROMPTS_PER_STEP * int(steps), 128)
    before = exact_share(engine, held_out)
    for step, start in enumerate(range(0, len(train), PROMPTS_PER_STEP), 1):
        print(f"step {step}: reward {grpo_step(engine, train[start : start + PROMPTS_PER_STEP]):.2f}")
    print(f"Exact match on held-out prompts: before {before:.1%}, after {exact_share(engine, held_out):.1%}.")
    engine.save_model("runs/grpo_from_scratch")


if __name__ == "__main__":
    main(*sys.argv[1:])
