"""What TRL has no counterpart for: ms-swift's options, dynamic sampling and skipped groups."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import naive, tiny
from tests.methods.test_grpo import naive_gradient, rows_of, watch
from tests.runs import Gradients, Recorder, first_gradient, grpo, lines, spread_reward
from trunkline.sampling.sampler import Sequence

MANY = [{"prompt": f"Question {n}", "number": n} for n in range(12)]


def odd_rows_are_tied(number, **keywords):
    return [1.0 if n % 2 else score for n, score in zip(number, spread_reward(**keywords), strict=True)]


def by_group(calls):
    """Groups that finish together are judged in one call."""
    lists = ("prompts", "completion_ids", "rewards", "number")
    return [{k: call[k][at : at + 4] for k in lists} for call in calls for at in range(0, len(call["rewards"]), 4)]


def tokens_trained(trainer):
    counts = []
    embedding = trainer.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, x: counts.append(x[0].numel() * torch.is_grad_enabled()))
    return counts


def test_tied_groups_cost_no_pass_and_stay_in_the_denominator():
    recorder = Recorder(odd_rows_are_tied)
    trainer = grpo(rewards=recorder, rows=MANY, prompts_per_step=4, shuffle_dataset=False, max_steps=1)
    counts = tokens_trained(trainer)
    gradient = first_gradient(trainer)
    rows = rows_of(recorder.calls[0])
    assert naive.relative_error(gradient, naive_gradient(tiny.model(), rows)) < 1e-4
    useful = [tuple(sample.ids[:-1]) for sample, advantage in rows if advantage]
    assert len(useful) == 8 and sum(counts) == len({ids[:end] for ids in useful for end in range(1, len(ids) + 1)})
    entropy = torch.cat(
        [torch.distributions.Categorical(logits=naive.logits(tiny.model(), s)).entropy() for s, _ in rows]
    )
    assert trainer.state.log_history[0]["entropy"] == pytest.approx(float(entropy.mean()), 1e-5)


def test_the_optimizer_steps_even_if_every_group_is_skipped():
    def then_tied(trainer_state, **keywords):
        return [0.0] * 8 if trainer_state.global_step else spread_reward(**keywords)

    # A bonus too small to matter makes every group go through the model.
    skipping, computing = (
        grpo(rewards=then_tied, max_steps=3, entropy_coef=coef, weight_decay=0.1) for coef in (0, 1e-30)
    )
    counts = tokens_trained(skipping)
    for trainer in (computing, skipping):
        trainer.train()
    assert [count for count in counts if count][1:] == [4, 4]  # the pass that adds zero, over a made-up sample
    assert torch.allclose(naive.weights(skipping.model), naive.weights(computing.model), atol=1e-6)
    assert all(line["sampling/sampling_logp_difference/max"] < 1e-4 for line in lines("out/metrics.jsonl"))


@pytest.mark.parametrize("cache", [None, 60])
def test_dynamic_sampling_trains_on_full_batches_of_untied_groups(cache):
    recorder, gradients = Recorder(odd_rows_are_tied), Gradients()
    options = {"prompts_per_step": 4, "shuffle_dataset": False, "max_steps": 1, "max_grad_norm": 0}
    trainer = grpo(None, recorder, MANY, [gradients], dynamic_sample=True, max_cache_tokens=cache, **options)
    trainer.train()
    recorder.calls = by_group(recorder.calls)
    good = [call for call in recorder.calls if call["number"][0] % 2 == 0]
    spares = [row for row in np.random.default_rng([43, 0]).permutation(12).tolist() if row > 3]
    assert [call["number"][0] for call in recorder.calls] == [0, 1, 2, 3, *spares[: len(recorder.calls) - 4]]
    expected = naive_gradient(tiny.model(), [row for call in good for row in rows_of(call)])
    assert len(good) == 4 and naive.relative_error(gradients.seen[0], expected) < 1e-4
    logged, discarded = trainer.state.log_history[0], len(recorder.calls) - 4
    assert (logged["frac_reward_zero_std"], logged["dynamic_sample/resampled"]) == (0, discarded)
    assert sum("discarded" in line for line in lines("out/completions.jsonl")) == 4 * discarded > 0


def test_the_good_groups_are_kept_when_the_tries_run_out():
    def only_row_0(number, **keywords):
        return [score * (n == 0) for n, score in zip(number, spread_reward(**keywords), strict=True)]

    recorder, options = Recorder(only_row_0), {"prompts_per_step": 3, "max_steps": 1, "shuffle_dataset": False}
    trainer = grpo(None, recorder, MANY, dynamic_sample=True, max_resample_times=2, **options)
    gradient, recorder.calls = first_gradient(trainer), by_group(recorder.calls)
    assert len(recorder.calls) == 9 and trainer.state.log_history[0]["dynamic_sample/tied"] == 2
    rows = [row for call in (recorder.calls[0], *recorder.calls[-2:]) for row in rows_of(call)]
    assert naive.relative_error(gradient, naive_gradient(tiny.model(), rows)) < 1e-4


@pytest.mark.parametrize(
    "options", [{"reward_clip_range": (-2, -1)}, {"mask_truncated_completions": True, "min_new_tokens": 10}], ids=str
)
def test_a_group_that_clipping_or_masks_leave_with_no_signal_is_replaced_too(options):
    trainer = grpo(rows=MANY, dynamic_sample=True, max_steps=1, **options)
    trainer.train()
    assert trainer.state.log_history[0]["dynamic_sample/resampled"] == 6


def test_a_run_with_dynamic_sampling_resumes_exactly():
    options = {"rewards": odd_rows_are_tied, "rows": MANY, "dynamic_sample": True, "max_steps": 4}
    unbroken, resumed = grpo(**options, save_strategy="steps", save_steps=2), grpo(**options, output_dir="again")
    unbroken.train()
    resumed.train("out/checkpoint-2")
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


def test_overlong_filter_keeps_masked_tokens_in_the_normaliser():
    _, calls, gradients, _ = watch(tiny.model(), max_steps=1, overlong_filter=True, prompts_per_step=6)
    cut = [len(ids) == 10 and ids[-1] not in (2, *range(4, 34)) for ids in calls[0]["completion_ids"]]
    rows = [
        (sample, 0.0 if masked else advantage)
        for (sample, advantage), masked in zip(rows_of(calls[0]), cut, strict=True)
    ]
    assert any(cut) and naive.relative_error(gradients[0], naive_gradient(tiny.model(), rows)) < 1e-4


def test_reinforce_plus_plus_takes_the_kl_from_the_reward():
    _, calls, gradients, models = watch(tiny.model(), advantage_estimator="reinforce_plus_plus", beta=0.5)
    samples = [sample for sample, _ in rows_of(calls[1])]
    kl = torch.tensor([(naive.logprobs(models[1], s) - naive.logprobs(models[0], s)).sum().item() for s in samples])
    rewards = (torch.tensor(calls[1]["rewards"]) - 0.5 * kl).view(-1, 4)
    centred = (rewards - rewards.mean(1, keepdim=True)).flatten()
    rows = list(zip(samples, (centred / (centred.std() + 1e-4)).tolist(), strict=True))
    assert naive.relative_error(gradients[1], naive_gradient(models[1], rows)) < 1e-4


def test_with_one_advantage_a_completion_sequence_token_equals_sequence():
    options = {"num_iterations": 2, "loss_type": "grpo", "epsilon": 0.1, "learning_rate": 1e-4}
    results = [
        watch(tiny.model(), importance_sampling_level=level, **options)[2][1]
        for level in ("sequence_token", "sequence", "token")
    ]
    assert naive.relative_error(results[0], results[1]) < 1e-4 < naive.relative_error(results[0], results[2])


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_the_correction_for_a_sampler_that_is_slightly_off(mode, monkeypatch):
    def off_by(ids):
        return (np.array(ids) % 5 - 2) * 2e-3

    def to_sample(row, *arguments, real=Sequence.to_sample):
        sample = real(row, *arguments)
        return replace(sample, sampler_logprobs=sample.sampler_logprobs - off_by(sample.target_ids))

    recorder, bound = Recorder(), 1.003
    trainer = grpo(
        None, recorder, max_steps=1, rollout_importance_sampling_mode=mode, rollout_importance_sampling_threshold=bound
    )
    monkeypatch.setattr(Sequence, "to_sample", to_sample)
    gradient, model, rows = first_gradient(trainer), tiny.model(), rows_of(recorder.calls[0])
    for sample, advantage in rows:
        gap = torch.tensor(off_by(sample.target_ids))
        weight = (gap.sum() if "sequence" in mode else gap).exp()
        weight = weight.clamp(max=bound) if "truncate" in mode else weight * (weight <= bound)
        (-(weight * advantage * naive.logprobs(model, sample)).sum() / sum(len(s.targets) for s, _ in rows)).backward()
    assert naive.relative_error(gradient, naive.gradient(model)) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "bnpo", "top_entropy_quantile": 0.4, "entropy_coef": 0.1},
        {"loss_type": "vespo", "beta": 0.1},
        {"loss_type": "sapo", "loss_normalizer": "token", "importance_sampling_level": "sequence"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_chunking_changes_nothing_on_completions_of_very_different_lengths(options):
    options = options | {"max_completion_length": 300, "stop_token_ids": [4, 5], "num_iterations": 2, "optim": "sgd"}
    runs = [watch(tiny.model(), max_tokens_per_microbatch=budget, **options) for budget in (1, 250, 100_000)]
    lengths = list(map(len, runs[0][1][0]["completion_ids"]))
    assert max(lengths) > 10 * min(lengths)
    for _, _, gradients, _ in runs[1:]:
        assert naive.relative_error(gradients[1], runs[0][2][1]) < 1e-4
