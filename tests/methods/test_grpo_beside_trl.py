"""The same completions through TRL 1.16's own trainer give the same gradients and metrics."""

import datasets
import pytest
import torch
import trl

import trunkline
from tests import naive, tiny
from tests.runs import OPTIONS, PROMPTS, Gradients, Recorder, spread_reward

MOVED = {"num_iterations": 3}  # so that the ratio leaves 1
STOPS = [tiny.EOS, *OPTIONS["stop_token_ids"]]


def second_reward(completion_ids, **_):
    return [None if len(ids) == 3 else 10.0 * (ids[0] % 3) for ids in completion_ids]


def compare(method, options, model_folder):
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    options = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.05, "shuffle_dataset": False, **options}
    options |= {"reward_weights": [1, 0.1], "max_grad_norm": 0}
    recorder, ours, theirs = Recorder(), Gradients(), Gradients()
    config = getattr(trunkline, f"{method}Config")(**OPTIONS | options)
    trainer = getattr(trunkline, f"{method}Trainer")(
        model_folder, [recorder, second_reward], config, rows, callbacks=[ours]
    )
    trainer.train()

    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 10, "logging_steps": 1}
    config = getattr(trl, f"{method}Config")("trl", use_cpu=True, bf16=False, save_strategy="no", **sizes, **options)
    data, calls = datasets.Dataset.from_list(rows), iter(recorder.calls)
    peer = getattr(trl, f"{method}Trainer")(
        str(model_folder), [spread_reward, second_reward], config, data, callbacks=[theirs]
    )

    def replay(input_ids, **_):
        completions = [ids + [tiny.PAD] * (10 - len(ids)) for ids in next(calls)["completion_ids"]]
        return torch.cat([input_ids, torch.tensor(completions)], dim=1)

    peer.model.generate, peer.eos_token_ids = replay, STOPS
    peer.train()

    assert len(ours.seen) == 3
    for mine, other in zip(ours.seen, theirs.seen, strict=True):
        assert naive.relative_error(mine, other) < 1e-4
    # With one ratio a completion, TRL's share of clipping counts completions, and ours counts tokens.
    by_sequence = method == "RLOO" or "importance_sampling_level" in options
    for mine, other in zip(trainer.state.log_history[:3], peer.state.log_history[:3], strict=True):
        for name in other.keys() - {"step_time", "epoch"}:
            if not (by_sequence and name.startswith("clip_ratio")):
                assert mine[name.replace("spread_reward", "Recorder")] == pytest.approx(other[name], 1e-3, 1e-4), name


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "grpo", "temperature": 0.6},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        {"loss_type": "bnpo", "scale_rewards": "batch"},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"beta": 0.4},
        {"beta": 0.4, "use_bias_correction_kl": False},
        {"beta": 0.4, "sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.3},
        MOVED | {"epsilon": 0.02, "epsilon_high": 0.04, "delta": 1.1},
        MOVED | {"loss_type": "cispo", "epsilon_high": 1.02},
        MOVED | {"loss_type": "sapo", "sapo_temperature_neg": 3.0},
        MOVED | {"loss_type": "vespo"},
        MOVED | {"loss_type": "luspo", "importance_sampling_level": "sequence", "learning_rate": 0.005},
        MOVED | {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.01, "beta": 0.2},
        MOVED | {"off_policy_mask_threshold": 0.03},
        MOVED | {"top_entropy_quantile": 0.33},
        {"mask_truncated_completions": True},
        {"mask_truncated_completions": True, "loss_type": "grpo", "beta": 0.1},
        {"entropy_coef": 0.3, "loss_type": "grpo", "top_entropy_quantile": 0.5},
        {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2},
    ],
    ids=str,
)
def test_grpo(options, model_folder):
    compare("GRPO", options, model_folder)


@pytest.mark.parametrize(
    "options",
    [{}, MOVED | {"beta": 0.0}, {"beta": 0.5, "normalize_advantages": True, "reward_clip_range": (0.2, 2.0)}],
    ids=str,
)
def test_rloo(options, model_folder):
    compare("RLOO", options, model_folder)
