"""The same completions through TRL 1.16's own trainer give the same gradients and metrics."""

import datasets
import pytest
import trl

from tests import naive, tiny
from tests.runs import PROMPTS, Gradients, Recorder, grpo, spread_reward


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "grpo", "temperature": 0.6},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        {"loss_type": "bnpo", "scale_rewards": "batch"},
        {"beta": 0.4},
        {"beta": 0.4, "use_bias_correction_kl": False},
        {"num_iterations": 3, "epsilon": 0.02, "epsilon_high": 0.04, "delta": 1.1},
    ],
    ids=str,
)
def test_three_steps(options, model_folder, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    options = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.05, "shuffle_dataset": False, **options}
    recorder, ours, theirs = Recorder(), Gradients(), Gradients()
    trainer = grpo(model_folder, recorder, rows, [ours], **options)
    trainer.train()
    calls = iter(recorder.calls)

    def replay(prompts, _):
        call = next(calls)
        assert prompts == call["prompts"]
        prompt_ids = tiny.tokenizer()(prompts)["input_ids"]
        return {"prompt_ids": prompt_ids, "completion_ids": call["completion_ids"], "logprobs": None}

    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 10, "logging_steps": 1}
    config = trl.GRPOConfig("trl", use_cpu=True, bf16=False, save_strategy="no", **sizes, **options)
    data = datasets.Dataset.from_list(rows)
    peer = trl.GRPOTrainer(str(model_folder), spread_reward, config, data, callbacks=[theirs], rollout_func=replay)
    peer.train()

    assert len(ours.seen) == 3
    for mine, other in zip(ours.seen, theirs.seen, strict=True):
        assert naive.relative_error(mine, other) < 1e-4
    for mine, other in zip(trainer.state.log_history[:3], peer.state.log_history[:3], strict=True):
        # TRL times its steps too, and sees no stop in the ids that end a completion here.
        for name in other.keys() - {"step_time", "epoch"}:
            if "terminated" not in name and "clipped_ratio" not in name:
                assert mine[name.replace("spread_reward", "Recorder")] == pytest.approx(other[name], 1e-3, 1e-4), name
