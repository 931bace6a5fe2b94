"""A small run of each method. `python -m tests.stored.programs` stores them, once for each format.

These programs and the archives that they wrote stand for users' own, so neither may change.
"""

import contextlib
import os
import sys
import tarfile
import tempfile
from pathlib import Path

from peft import LoraConfig

import trunkline
from tests import tiny
from trunkline.engine.sealed import FORMAT

HERE = Path(__file__).parent
SAVED, STEPS = 1, 3
TEXTS = ["Rain is wet.", "The sun is hot.", "Snow is cold.", "Wind blows."]
PROMPTS = [{"prompt": text[:5]} for text in TEXTS]
PAIRS = [{"prompt": text[:5], "chosen": text[5:], "rejected": " No."} for text in TEXTS]
RATED = [{"prompt": text[:5], "completion": text[5:], "reward": at} for at, text in enumerate(TEXTS)]
COMMON = {"max_steps": STEPS, "save_steps": 1, "logging_steps": 2, "learning_rate": 1e-2, "use_cpu": True}
COMMON |= {"per_device_train_batch_size": 2, "adam_epsilon": 1e-3}  # at 1e-8, Adam makes a step of rounding noise
SAMPLING = {"max_completion_length": 4, "per_device_train_batch_size": 4}
# Name: the trainer, its rows and its options. The online ones stop in the middle of a rollout.
RUNS = {
    "sft": ("SFT", [{"text": text} for text in TEXTS], {}),
    "sft-lora": ("SFT", [{"text": text} for text in TEXTS], {}),
    "iterative": ("IterativeSFT", None, {}),
    "grpo": ("GRPO", PROMPTS, SAMPLING | {"num_generations": 2, "num_iterations": 2, "beta": 0.1}),
    "rloo": ("RLOO", PROMPTS, SAMPLING),
    "ppo": ("PPO", PROMPTS, SAMPLING | {"ppo_epochs": 2, "target_kl": 0.1, "scale_reward": "running"}),
    "rft": ("RFT", PROMPTS, SAMPLING | {"n_generations_per_prompt": 4, "per_device_train_batch_size": 2}),
    "ilql": ("ILQL", RATED, {"steps_for_target_q_sync": 1, "alpha": 0.5}),
    "dpo": ("DPO", PAIRS, {}),
    "kto": ("KTO", PAIRS, {}),
    "reward": ("Reward", PAIRS, {}),
}


def reward(completion_ids, **_):
    return [sum(ids) % 17 / 17 for ids in completion_ids]


def train(name, output_dir, resume=None, **more):
    """From the folder `model`."""
    method, rows, options = RUNS[name]
    args = getattr(trunkline, f"{method}Config")(output_dir, resume_from_checkpoint=resume, **COMMON | options | more)
    arguments = {"train_dataset": rows} if rows else {}
    arguments |= {"reward_funcs": reward} if rows is PROMPTS else {}
    arguments |= {"peft_config": LoraConfig(r=2, target_modules=["q_proj"])} if name.endswith("lora") else {}
    trainer = getattr(trunkline, f"{method}Trainer")("model", args=args, **arguments)
    if rows:
        trainer.train()
    while trainer.state.global_step < STEPS:
        trainer.step(texts=TEXTS[trainer.state.global_step :][:2])
    trainer.save_model()
    return trainer


def store(archive):
    from tests.distributed import launch

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    tiny.model(**sizes, tie_word_embeddings=True).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    for name in RUNS:
        train(name, name)
    launch.succeeded(launch.torchrun(["-m", "tests.stored.programs", "sharded"], Path.cwd()))

    def kept(member):
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        name = Path(member.name).name
        later = name.startswith("checkpoint-") and name != f"checkpoint-{SAVED}"
        return None if later or name == "report.html" else member

    with tarfile.open(archive, "x:xz") as tar:
        for name in ["model", *RUNS, "grpo-sharded"]:
            tar.add(name, filter=kept)


if __name__ == "__main__":
    if sys.argv[1:] == ["sharded"]:
        train("grpo", "grpo-sharded", fsdp="full_shard", per_device_train_batch_size=2)
    else:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            os.environ["TRUNKLINE_CACHE"] = "cache"
            store(HERE.resolve() / f"format-{FORMAT}.tar.xz")
