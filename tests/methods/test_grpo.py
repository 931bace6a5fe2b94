"""The gradient that a GRPO step applies, beside a row-by-row loop on the stock model."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from tests import naive, tiny
from tests.runs import Gradients, Recorder, grpo
from trunkline.types import Sample

GROUP = 4


def rows_of(call, seq2seq=False):
    """(sample, advantage) for each completion that a reward function was shown."""
    rewards = torch.tensor(call["rewards"], dtype=torch.float64).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    prompts = tiny.tokenizer()(call["prompts"])["input_ids"]
    samples = [
        Sample.of([tiny.PAD], ids, source_ids=prompt) if seq2seq else Sample.of(prompt, ids)
        for prompt, ids in zip(prompts, call["completion_ids"], strict=True)
    ]
    return list(zip(samples, advantages.flatten().tolist(), strict=True))


def naive_gradient(model, rows, old=None, reference=None, *, loss_type="dapo", temperature=1.0, beta=0.0, **clip):
    low = clip.get("epsilon", 0.2)
    high, cap = clip.get("epsilon_high", low), clip.get("delta", torch.inf)
    model.zero_grad()
    for sample, advantage in rows:
        logprobs = naive.logprobs(model, sample, temperature)
        ratio = (logprobs - naive.logprobs(old or model, sample, temperature).detach()).exp()
        loss = -torch.min(ratio.clamp(max=cap) * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
        if beta:
            gap = naive.logprobs(reference, sample, temperature).detach() - logprobs
            loss = loss + beta * (gap.exp() - gap - 1) * ratio
        tokens = sum(len(other.targets) for other, _ in rows)
        (loss.sum() / {"dapo": tokens, "grpo": len(loss) * len(rows), "dr_grpo": 10 * len(rows)}[loss_type]).backward()
    return naive.gradient(model)


class Copies(TrainerCallback):
    """The model as it was at the start of each step."""

    def __init__(self):
        self.models = []

    def on_step_begin(self, args, state, control, model, **_):
        self.models.append(copy.deepcopy(model).eval())


def watch(model, **options):
    recorder, gradients, copies = Recorder(), Gradients(), Copies()
    trainer = grpo(model, recorder, callbacks=[gradients, copies], max_grad_norm=0, **options)
    trainer.train()
    return trainer, recorder.calls, gradients.seen, copies.models


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradient_equals_the_naive_loop_on_every_family(family, said):
    options = {"max_steps": 1, "prompts_per_step": 6, "temperature": 0.7, "router_aux_loss_coef": 0}
    trainer, calls, gradients, _ = watch(tiny.model(family), **options)
    rows = rows_of(calls[0], seq2seq=family == "t5")
    assert len({len(sample.targets) for sample, _ in rows}) > 2
    assert naive.relative_error(gradients[0], naive_gradient(tiny.model(family), rows, temperature=0.7)) < 1e-4
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4
    assert ("padded batches" in said()) == (family in tiny.PADDED)


@pytest.mark.parametrize("family", ["llama", "mistral-sliding", "lfm2-hybrid"])
@pytest.mark.parametrize("budget", [1, 30, 47, 100_000])
@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_any_budget_gives_that_gradient(family, budget, loss_type):
    _, calls, gradients, _ = watch(
        tiny.model(family), max_steps=1, max_tokens_per_microbatch=budget, loss_type=loss_type
    )
    expected = naive_gradient(tiny.model(family), rows_of(calls[0]), loss_type=loss_type)
    assert naive.relative_error(gradients[0], expected) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2", "falcon-alibi", "t5"])
def test_checkpointing_and_dropout_leave_the_gradient_alone(family):
    dropout = {"llama": {"attention_dropout": 0.3}, "falcon-alibi": {"hidden_dropout": 0.3}}.get(family, {})
    _, calls, gradients, _ = watch(tiny.model(family, **dropout).train(), max_steps=1, gradient_checkpointing=True)
    expected = naive_gradient(tiny.model(family), rows_of(calls[0], seq2seq=family == "t5"))
    assert naive.relative_error(gradients[0], expected) < 1e-4


@pytest.mark.parametrize("options", [{"beta": 0.3}, {"epsilon": 0.05, "epsilon_high": 0.1, "delta": 1.3}])
def test_a_reused_rollout_is_clipped_against_the_policy_that_sampled_it(options):
    trainer, calls, gradients, models = watch(
        tiny.model(), max_steps=5, num_iterations=2, steps_per_generation=2, **options
    )
    assert [len(call["rewards"]) for call in calls] == [16, 8]
    for step, (rollout, start, sampled_at) in enumerate([(0, 0, 0), (0, 8, 0), (0, 0, 0), (0, 8, 0), (1, 0, 4)]):
        rows = rows_of(calls[rollout])[start : start + 8]
        expected = naive_gradient(models[step], rows, models[sampled_at], models[0], **options)
        assert naive.relative_error(gradients[step], expected) < 1e-4
    clipped = [entry["clip_ratio/region_mean"] for entry in trainer.state.log_history[:5]]
    assert all(entry["sampling/sampling_logp_difference/max"] < 1e-4 for entry in trainer.state.log_history[:5])
    assert clipped[0] == clipped[4] == 0 < clipped[2]


def test_the_reference_under_lora_is_the_starting_adapter():
    config = LoraConfig(target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False, lora_dropout=0.5)
    trainer, calls, gradients, models = watch(get_peft_model(tiny.model(), config), beta=0.5)
    first, second = trainer.state.log_history[:2]
    assert first["kl"] < 1e-10 < second["kl"]
    expected = naive_gradient(models[1], rows_of(calls[1]), reference=models[0], beta=0.5)
    assert naive.relative_error(gradients[1], expected) < 1e-4


def test_top_k_does_not_shrink_the_gradient():
    _, calls, gradients, _ = watch(tiny.model(), max_steps=1, num_iterations=2, top_k=3, repetition_penalty=1.5)
    assert naive.relative_error(gradients[0], naive_gradient(tiny.model(), rows_of(calls[0]))) < 1e-4


def test_the_pad_id_changes_nothing():
    results = [watch(tiny.model("falcon-alibi", pad_token_id=pad), max_steps=1)[2][0] for pad in (0, tiny.EOS, 70)]
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_each_distinct_token_is_embedded_once_to_sample_and_once_to_train():
    model, recorder, counts = tiny.model(), Recorder(), {False: 0, True: 0}
    trainer = grpo(model, recorder, max_steps=1, prompts_per_step=6, top_k=2)

    def count(_, inputs):
        counts[torch.is_grad_enabled()] += inputs[0].numel()

    model.get_input_embeddings().register_forward_pre_hook(count)
    trainer.train()
    sequences = [tuple(sample.ids[:-1]) for sample, _ in rows_of(recorder.calls[0])]  # the last predicts nothing
    distinct = len({sequence[:length] for sequence in sequences for length in range(1, len(sequence) + 1)})
    assert counts == {False: distinct, True: distinct}
    assert distinct < sum(map(len, sequences)) / 2
