"""Samples replies from a model, keeps the replies that pass a check, trains on them, and repeats."""

import random

from trunkline import IterativeSFTConfig, IterativeSFTTrainer


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", rounds=6, passes=lambda reply, total: reply == str(total)):
    trainer = IterativeSFTTrainer(model, IterativeSFTConfig("runs/iterative", learning_rate=2e-5))
    for _ in range(rounds):
        sums = [(random.randint(1, 9), random.randint(1, 9)) for _ in range(128)]
        chats = [[{"role": "user", "content": f"What is {a} + {b}? Reply with the number alone."}] for a, b in sums]
        replies = trainer.generate(chats, max_new_tokens=12)
        kept = [at for at, reply in enumerate(replies) if passes(reply, sum(sums[at]))]
        if trainer.is_world_process_zero():
            print(f"{len(kept)} of {len(replies)} replies pass")
        # Call step even if nothing was kept. Each rank has its own sums, and every rank must take part in every step.
        trainer.step(texts=[chats[at] for at in kept], texts_labels=[replies[at] for at in kept])
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
