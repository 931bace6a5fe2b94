"""Trains distilgpt2 with PPO to continue a review in a positive way. A sentiment classifier gives the reward."""

import random
from itertools import product

from transformers import pipeline

from trunkline import PPOConfig, PPOTrainer

OPENINGS = [
    "I thought the {} was",
    "Honestly, the {}",
    "After an hour, the {}",
    "My friend said the {}",
    "In the end the {}",
    "The {} in this film",
    "What I noticed about the {}",
    "Compared with the book, the {}",
    "At first the {}",
]
TOPICS = [
    "acting",
    "plot",
    "music",
    "ending",
    "script",
    "cast",
    "story",
    "camera work",
    "dialogue",
    "pacing",
    "villain",
    "hero",
    "opening scene",
    "editing",
    "direction",
    "humour",
    "romance",
    "setting",
    "sequel",
    "twist",
]


def main(model="distilbert/distilgpt2", judge="distilbert/distilbert-base-uncased-finetuned-sst-2-english", **options):
    rows = [{"prompt": opening.format(topic)} for opening, topic in product(OPENINGS, TOPICS)]
    random.Random(0).shuffle(rows)

    def positive(prompts, completions, **kwargs):
        verdicts = classify([prompt + completion for prompt, completion in zip(prompts, completions, strict=True)])
        return [next(one["score"] for one in verdict if one["label"] == "POSITIVE") for verdict in verdicts]

    settings = {
        "max_steps": 168,
        "per_device_train_batch_size": 16,
        "num_rollouts": 64,
        "ppo_epochs": 2,
        "max_completion_length": 16,
        "num_layers_unfrozen": 2,
        "learning_rate": 1e-4,
        "lr_scheduler_type": "constant",
        "init_kl_coef": 0.02,
        "vf_coef": 0.1,
        "num_generations_eval": 3,
        "eval_strategy": "steps",
        "eval_on_start": True,
        "logging_steps": 24,
        "save_strategy": "no",
    }
    config = PPOConfig("runs/sentiment", **settings | options)
    classify = pipeline("text-classification", judge, top_k=None, batch_size=32, device=config.device)
    trainer = PPOTrainer(model, positive, config, rows[40:], rows[:40])
    trainer.train()
    trainer.save_model()
    prompts = [row["prompt"] for row in rows[:3]]
    replies = trainer.generate(prompts)
    if not trainer.is_world_process_zero():
        return trainer
    for entry in trainer.state.log_history:
        if "eval_reward" in entry:
            score, kl = entry["eval_reward"], entry["eval_policy/kl"]
            print(f"step {entry['step']:>3}: held-out positive {score:.3f}, KL {kl:.2f}")
    for prompt, reply in zip(prompts, replies, strict=True):
        print(repr(prompt + reply))
    return trainer


if __name__ == "__main__":
    main()
