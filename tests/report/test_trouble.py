"""Each trouble from both sides, on metrics that follow a simple model of a run."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from tests.report import made
from tests.report.made import GAP, GRPO, PPO, ramp, sampled
from trunkline import GRPOConfig, PPOConfig, RFTConfig
from trunkline.report.completions import select_completions
from trunkline.report.learning_checks import learning_troubles
from trunkline.report.records import read_run
from trunkline.report.rollout_checks import rollout_troubles

N = 100
LIMIT, WEIGHT, CUT = (
    GAP.replace("mean", "limit"),
    "sampling/importance_sampling_ratio/mean",
    "completions/clipped_ratio",
)
LEARNING, FLAT = sampled(ramp(N, 0.2, 0.7)), sampled(ramp(N, 0.4, 0.4))
SOLVED, PLATEAU = sampled(ramp(N, 0.3, 1, 1)), sampled(ramp(N, 0.2, 0.5, 0.5, 0.5, 0.5))
UNGROUPED = {name: LEARNING[name] for name in ("reward", "reward_std")}
COLLAPSE = ramp(N, 1.0, 0.1, 0.02, 0.02)
LOSS = ramp(N, 2, 1, 0.5) + np.random.default_rng(0).normal(0, 0.05, N)


def evaluations(*values):
    return dict(zip(np.linspace(0, N, len(values) + 1)[1:].astype(int).tolist(), values, strict=True))


def troubles(columns, steps=N, chat=False, **config):
    prompt = [{"role": "user", "content": "Hi"}] if chat else "Hi"
    lines = [made.completion(1, reward=float(at % 2), prompt=prompt) for at in range(64)]
    run = read_run(made.folder("run", made.table(steps, columns), lines, **config))
    selection = select_completions(run)
    return rollout_troubles(run, selection) + learning_troubles(run, selection)


TROUBLED = {
    "all wrong": (sampled(np.zeros(N)), {}, "do not tell completions apart", "partial credit"),
    "nearly all wrong": (sampled(np.full(N, 0.004), groups=64), {}, "do not tell completions", "partial credit"),
    "all right": (SOLVED, {}, "Nothing is left to learn", "harder prompts"),
    "always 1": (sampled(np.ones(N)), {}, "do not tell completions apart", "If that is the maximum reward"),
    "right or wrong by prompt": (sampled(np.tile([0, 1], (N, 4))), {}, "always or never", "dynamic_sample"),
    "stuck on partial credit": (
        {"reward": ramp(N, 0.1, 0.4, 0.4), "reward_std": ramp(N, 0.2, 0, 0), "frac_reward_zero_std": ramp(N, 0, 1, 1)},
        {},
        "do not tell completions apart",
        "Read some completions",
    ),
    "PPO's constant reward": (
        {"reward": 0.0, "reward_std": 0.0},
        {"options": PPO},
        "No signal",
        "every completion got",
    ),
    "cut off": (LEARNING | {CUT: ramp(N, 0.1, 0.8)}, {}, "cut off", "max_completion_length (now 64)"),
    "cut off and masked": (LEARNING | {CUT: 0.9}, {"options": GRPO | {"overlong_filter": True}}, "cut off", "masked"),
    "PPO's chats cut off": (UNGROUPED | {CUT: 1.0}, {"options": PPO, "chat": True}, "cut off", "100%"),
    "collapse": (FLAT | {"entropy": COLLAPSE}, {}, "Entropy has collapsed", "entropy_coef"),
    "collapse half way up": (PLATEAU | {"entropy": COLLAPSE}, {}, "Entropy has collapsed", "to 0.02 nats"),
    "sudden KL": (LEARNING | {"kl": np.r_[ramp(88, 0, 0.05), [3] * 12]}, {}, "KL has blown up", "beta (now 0.04)"),
    "KL for nothing": (FLAT | {"kl": ramp(N, 0, 3)}, {}, "KL has blown up", "nats per token"),
    "KL far over target": (UNGROUPED | {"kl": 0.5, "policy/kl": 90}, {"options": PPO}, "KL has", "init_kl_coef"),
    "growing gap": (LEARNING | {GAP: ramp(N, 0.01, 0.02, 0.1), LIMIT: 0.2}, {}, "drifting", "use_vllm"),
    "gap that stopped the run": (LEARNING | {GAP: np.r_[[1e-6] * 99, 0.3]}, {}, "drifting", "0.3 on step 100"),
    "correction masks most": (LEARNING | {GAP: 0.02, LIMIT: 0.2, WEIGHT: 0.2}, {}, "drifting", "token_truncate"),
    "gamed": (
        LEARNING | {"eval_math_reward": evaluations(0.3, 0.42, 0.5, 0.46, 0.39, 0.3, 0.2), "eval_math_runtime": {1: 1}},
        {},
        "Training reward is rising while evaluation falls",
        "eval_math_reward went from 0.5 at step 42 to 0.2 at step 100",
    ),
    "gamed in trlX": (
        UNGROUPED | {"reward/mean": evaluations(0.5, 0.41, 0.3, 0.2)},
        {},
        "evaluation falls",
        "save_best",
    ),
    "gamed, with few evaluations": (
        LEARNING | {"eval_reward": evaluations(0.3, 0.6, 0.47, 0.3)},
        {},
        "evaluation falls",
        "metric_for_best_model=eval_reward",
    ),
    "overfit": ({"loss": LOSS, "eval_loss": evaluations(1.8, 1.5, 1.45, 1.55, 1.7)}, {}, "loss rises", "near step 60"),
    "reward fell": (sampled(ramp(N, 0.3, 0.8, 0.8, 0.1, 0.1)), {}, "The reward has fallen", "checkpoint near step"),
    "loss rose": ({"loss": LOSS[::-1]}, {}, "The loss is rising", "warmup_steps"),
    "skipped": ({"loss": LOSS, "skipped_steps": np.arange(1, N + 1) // 40}, {}, "skipped", "2 of 100 steps"),
    "skipped once in fp16": ({"skipped_steps": np.ones(N)}, {"dtype": "float16"}, "skipped", "1 of 100 steps"),
    "skipped often in fp16": ({"skipped_steps": np.arange(N) // 3}, {"dtype": "float16"}, "skipped", "bf16"),
    "unscored": (
        LEARNING | {"rewards/unscored": 32, "rewards/judge/failed": 32, "rewards/format/failed": 0},
        {},
        "Many completions have no reward",
        "about 50% of completions got no score, because judge failed",
    ),
    "nothing scored": ({"rewards/unscored": 64, "frac_reward_zero_std": 1}, {}, "no reward", "returned None"),
}
HEALTHY = {
    "learning": (LEARNING | {"entropy": ramp(N, 1, 0.4), "kl": ramp(N, 0, 0.1), CUT: 0.2, GAP: 1e-6}, {}),
    "solved at the very end": (sampled(ramp(N, *np.linspace(0.2, 0.9, 9), 1, 1)) | {"entropy": COLLAPSE}, {}),
    "low entropy, still rising": (LEARNING | {"entropy": COLLAPSE}, {}),
    "low entropy throughout": (FLAT | {"entropy": ramp(N, 0.08, 0.005)}, {}),
    "ties that have passed": (sampled(ramp(N, 0, 0, 0.5)), {}),
    "cut off only at first": (LEARNING | {CUT: ramp(N, 1, 0.1)}, {}),
    "continuations of a fixed length": (UNGROUPED | {CUT: 1.0}, {"options": PPO}),
    "a length that was asked for": (LEARNING | {CUT: 1.0}, {"options": GRPO | {"min_new_tokens": 64}}),
    "one spike of the KL": (LEARNING | {"kl": np.r_[[0.02] * 97, 5000, 0.02, 0.02]}, {}),
    "a short answer, learned": (LEARNING | {"kl": ramp(N, 0, 2.5)}, {}),
    "PPO's KL of whole completions": (UNGROUPED | {"kl": 0.4, "policy/kl": ramp(N, 0, 16)}, {"options": PPO}),
    "bf16's gap": (LEARNING | {GAP: ramp(N, 0.008, 0.04)}, {"dtype": "bfloat16"}),
    "vLLM's gap": (LEARNING | {GAP: ramp(N, 0.02, 0.03), LIMIT: 0.2, WEIGHT: 0.95}, {}),
    "fp32's rounding, growing": (LEARNING | {GAP: ramp(N, 1e-7, 1e-5)}, {}),
    "8-bit layers": (LEARNING | {GAP: 0.05}, {}),
    "evaluation rises too": (LEARNING | {"eval_reward": evaluations(0.2, 0.3, 0.45, 0.44, 0.6)}, {}),
    "one bad evaluation": (LEARNING | {"eval_reward": evaluations(0.3, 0.4, 0.5, 0.55, 0.6, 0.3)}, {}),
    "evaluation falls alone": (FLAT | {"eval_reward": evaluations(0.5, 0.4, 0.3, 0.2)}, {}),
    "SFT's entropy": ({"loss": LOSS, "entropy": COLLAPSE, "eval_loss": evaluations(1.8, 1.5, 1.4, 1.41, 1.42)}, {}),
    "RFT's entropy": (FLAT | {"entropy": COLLAPSE, "pool_size": 64}, {}),
    "KTO's baseline": ({"loss": 0.4, "kl": ramp(N, 0, 40)}, {}),
    "a few unscored": (LEARNING | {"rewards/unscored": 3}, {}),
}


@pytest.mark.parametrize("case", TROUBLED)
def test_trouble_is_named_with_figures_and_advice(case):
    columns, config, title, words = TROUBLED[case]
    [found] = troubles(columns, **config)
    assert title in found.title and not found.title.endswith(".")
    assert words in f"{found.evidence} {found.advice}"
    options = {field.name for kind in (GRPOConfig, PPOConfig, RFTConfig) for field in fields(kind)}
    others = {"soft_overlong", "token_truncate", "eval_loss", "eval_reward", "eval_math_reward", "save_best"}
    assert set(re.findall(r"\w+_\w+", found.advice)) <= options | others


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_raises_no_alarm(case):
    columns, config = HEALTHY[case]
    assert troubles(columns, **config) == []


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_few_bad_steps_prove_nothing(steps):
    columns = sampled(np.zeros(steps)) | {CUT: 1.0, "entropy": ramp(steps, 1, 0), "kl": ramp(steps, 0, 50)}
    assert troubles(columns, steps) == []


def test_one_round_of_rft_is_enough():
    [found] = troubles({"reward": {1: 0.0}, "reward_std": {1: 0.0}, "pool_size": {1: 64}}, 3)
    assert "n_generations_per_prompt" in found.advice


def test_the_noise_of_small_batches_and_evaluations_raises_no_alarm():
    alarms = []
    for seed in range(60):
        steps, draw = (20, 40, 150)[seed % 3], np.random.default_rng(seed)
        chance = ramp(steps, 0.3, 0.6, 0.65)
        evaluated = {step: draw.binomial(32, chance[step - 1]) / 32 for step in range(4, steps + 1, 4)}
        alarms += troubles(sampled(chance, seed, groups=2) | {"eval_reward": evaluated}, steps)
    assert alarms == []


def test_the_manual_lists_every_trouble():
    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text()
    titles = {troubles(columns, **config)[0].title for columns, config, *_ in TROUBLED.values()}
    assert [title for title in titles if title not in manual] == []
