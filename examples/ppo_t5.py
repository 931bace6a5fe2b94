"""Trains an encoder-decoder with PPO. t5-small learns to summarise a report in about five words that name the place."""

import random
from itertools import product

from trunkline import PPOConfig, PPOTrainer

PEOPLE = ["The mayor", "A local teacher", "The fire chief", "A young engineer", "The team's coach", "A retired nurse"]
EVENTS = [
    "opened a new library",
    "planted fifty trees",
    "won a national prize",
    "repaired the old bridge",
    "led a parade",
]
PLACES = ["Boston", "Leeds", "Denver", "Dublin", "Perth", "Ottawa"]


def brief_and_placed(completions, place, **kwargs):
    return [(name in text) - abs(len(text.split()) - 5) / 10 for text, name in zip(completions, place, strict=True)]


def main(model="google-t5/t5-small", **options):
    rows = [
        {"prompt": f"summarize: {person} {event} in {place} on Monday. Many people came to watch.", "place": place}
        for person, event, place in product(PEOPLE, EVENTS, PLACES)
    ]
    random.Random(0).shuffle(rows)
    settings = {
        "max_steps": 48,
        "per_device_train_batch_size": 16,
        "num_rollouts": 32,
        "ppo_epochs": 2,
        "max_completion_length": 20,
        "num_layers_unfrozen": 2,
        "learning_rate": 5e-4,
        "init_kl_coef": 0.01,
        "vf_coef": 0.1,
        "num_generations_eval": 2,
        "eval_strategy": "steps",
        "eval_on_start": True,
        "logging_steps": 12,
        "save_strategy": "no",
    }
    trainer = PPOTrainer(model, brief_and_placed, PPOConfig("runs/t5", **settings | options), rows[32:], rows[:32])
    trainer.train()
    replies = trainer.generate([row["prompt"] for row in rows[:3]])
    if not trainer.is_world_process_zero():
        return trainer
    for entry in trainer.state.log_history:
        if "eval_reward" in entry:
            print(
                f"step {entry['step']:>3}: held-out reward {entry['eval_reward']:.3f}, KL {entry['eval_policy/kl']:.2f}"
            )
    print(replies)
    return trainer


if __name__ == "__main__":
    main()
