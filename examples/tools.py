"""Trains a model with GRPO to multiply two numbers with a calculator tool, and to report the result."""

import random

from trunkline import GRPOConfig, GRPOTrainer


def multiply(a: int, b: int) -> int:
    """Multiplies two integers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    return int(a) * int(b)


def question(a, b):
    return {"role": "user", "content": f"What is {a} times {b}?"}


def worked_example(a, b):
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    return [
        question(a, b),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "multiply", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]


def used_the_tool(completions, product, **_):
    return [
        float(any(message["role"] == "tool" and message["content"] == str(right) for message in messages))
        for messages, right in zip(completions, product, strict=True)
    ]


def answered(completions, product, **_):
    return [
        float(messages[-1]["content"] == f"It is {right}.")
        for messages, right in zip(completions, product, strict=True)
    ]


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=10):
    generator = random.Random(0)
    pairs = [(generator.randint(12, 999), generator.randint(12, 99)) for _ in range(256)]
    # A model this small calls no tool unless it sees examples. All prompts share them, so they are computed once.
    examples = [*worked_example(317, 24), *worked_example(58, 93)]
    rows = [{"prompt": [*examples, question(a, b)], "product": a * b} for a, b in pairs]
    config = GRPOConfig(
        "runs/tools",
        max_steps=steps,
        prompts_per_step=4,
        num_generations=6,
        max_completion_length=96,
        max_tool_calling_iterations=1,
        learning_rate=1e-5,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = GRPOTrainer(model, [used_the_tool, answered], config, rows, tools=[multiply])
    trainer.train()
    return trainer


if __name__ == "__main__":
    main()
