"""Times a PPO step that trains the top two blocks, and one that trains all blocks with a full copy as reference."""

import argparse
import multiprocessing
import resource
import tempfile

from benchmarks.common import MODEL


def measure(unfrozen: int, steps: int) -> str:
    from trunkline import PPOConfig, PPOTrainer

    rows = [{"prompt": f"Story {number}. Once upon a time, in a town by the sea, there lived"} for number in range(64)]
    with tempfile.TemporaryDirectory() as folder:
        config = PPOConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=16,
            ppo_epochs=1,
            max_completion_length=32,
            min_new_tokens=32,
            num_layers_unfrozen=unfrozen,
            logging_steps=steps,
            save_strategy="no",
        )
        trainer = PPOTrainer(MODEL, lambda completions: [len(text) / 100 for text in completions], config, rows)
        trainer.train()
    logged, copied = trainer.state.log_history[0], sum(w.numel() for w in trainer.model.parameters() if w.requires_grad)
    split = ", ".join(f"{phase} {logged[f'time/{phase}']:.1f} s" for phase in ("sample", "reference", "update"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{logged['step_time']:.1f} s a step ({split}), {peak:.1f} GB peak, {copied * 4 / 1e6:.0f} MB copied"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    steps = parser.parse_args().steps
    for unfrozen in (2, -1):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"num_layers_unfrozen={unfrozen:>2}: {pool.apply(measure, [unfrozen, steps])}", flush=True)


if __name__ == "__main__":
    main()
