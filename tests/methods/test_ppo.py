"""PPO beside a naive implementation on padded rectangles."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback

from tests import naive, tiny
from tests.runs import OPTIONS, ROWS, Recorder, lines, spread_reward
from trunkline import PPOConfig, PPOTrainer, RewardError
from trunkline.cli.main import main


def ppo(model=None, rewards=spread_reward, rows=ROWS, arguments=None, **options):
    defaults = OPTIONS | {
        "num_generations": 1,
        "per_device_train_batch_size": 6,
        "ppo_epochs": 2,
        "learning_rate": 3e-3,
    }
    model = tiny.model() if model is None else model
    return PPOTrainer(model, rewards, PPOConfig(**defaults | options), rows, None, tiny.tokenizer(), **arguments or {})


def everything(trainer):
    return trainer.engine.policy


class Watch(TrainerCallback):
    """The policy and heads at the start of each step, and the gradient of each."""

    def __init__(self, trainer):
        self.policy, self.copies, self.gradients = everything(trainer), [], []
        trainer.add_callback(self)

    def on_step_begin(self, *_, **__):
        self.copies.append(copy.deepcopy(torch.nn.ModuleList([self.policy.model, self.policy.heads["value"]])).eval())

    def on_pre_optimizer_step(self, *_, **__):
        self.gradients.append(naive.gradient(self.policy))


def padded_pass(parts, prompts, responses):
    """Log-probs and values, each [rows, longest response], from one padded forward of the stock model."""
    (model, head), seq2seq = parts, parts[0].config.is_encoder_decoder
    rows = [torch.tensor([tiny.PAD, *r] if seq2seq else p + r) for p, r in zip(prompts, responses, strict=True)]
    ids, mask = pad_sequence(rows, True), pad_sequence([torch.ones_like(row) for row in rows], True)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if seq2seq:
        source = tiny.tokenizer().pad({"input_ids": prompts}, return_tensors="pt", padding_side="right")
        inputs = {**source, "decoder_input_ids": ids}
    seen = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        logprobs = model(**inputs, use_cache=False).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    if hasattr(head, "backbone"):
        values = head.head(head.backbone.model.base_model(**inputs).last_hidden_state)[..., 0]
    else:
        values = head.layers(seen[0])[..., 0]
    spans = [slice(len(row) - len(r) - 1, len(row) - 1) for row, r in zip(rows, responses, strict=True)]
    return (pad_sequence([row[span] for row, span in zip(x, spans, strict=True)], True) for x in (logprobs, values))


def naive_gradient(now, sampled, start, call, scale=1.0, bound=10.0):
    prompts, responses = tiny.tokenizer()(call["prompts"])["input_ids"], call["completion_ids"]
    mask = pad_sequence([torch.ones(len(r)) for r in responses], True)
    with torch.no_grad():
        old, old_values = padded_pass(sampled, prompts, responses)
        rewards = torch.zeros_like(mask)
        for row, (response, score) in enumerate(zip(responses, call["rewards"], strict=True)):
            dense = score if isinstance(score, list) else [0.0] * (len(response) - 1) + [score]
            rewards[row, : len(dense)] = torch.tensor(dense).clamp(-bound, bound) / scale
        rewards -= 0.3 * (old - next(padded_pass(start, prompts, responses)))
        advantages, following = torch.zeros_like(mask), torch.zeros(len(mask))
        for at in reversed(range(mask.shape[1])):
            next_values = old_values[:, at + 1] if at + 1 < mask.shape[1] else 0
            following = (rewards[:, at] + 0.9 * next_values - old_values[:, at] + 0.9 * 0.8 * following) * mask[:, at]
            advantages[:, at] = following
        returns, real = advantages + old_values, advantages[mask > 0]
        advantages = (advantages - real.mean()) / (real.var() + 1e-8).sqrt()
    now.zero_grad()
    logprobs, values = padded_pass(now, prompts, responses)
    ratio = (logprobs - old).exp()
    policy_loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.9, 1.1))
    held = torch.max(torch.min(values, old_values + 0.05), old_values - 0.05)
    value_loss = torch.max((values - returns) ** 2, (held - returns) ** 2) / 2
    (((policy_loss + 0.7 * value_loss) * mask).sum() / mask.sum()).backward()
    return naive.gradient(now)


def check(model, reward=spread_reward, arguments=None, scales=lambda calls: (1, 1), **options):
    maths = {"init_kl_coef": 0.3, "gamma": 0.9, "lam": 0.8, "cliprange": 0.1, "cliprange_value": 0.05, "vf_coef": 0.7}
    recorder = Recorder(reward)
    trainer = ppo(model, recorder, arguments=arguments, max_steps=4, max_grad_norm=0, **maths, **options)
    watch = Watch(trainer)
    trainer.train()
    for step, gradient in enumerate(watch.gradients):
        parts = watch.copies[step], watch.copies[step - step % 2], watch.copies[0]
        scale, bound = scales(recorder.calls)[step // 2], options.get("cliprange_reward", 10)
        assert naive.relative_error(gradient, naive_gradient(*parts, recorder.calls[step // 2], scale, bound)) < 1e-4
    first, second, third = trainer.state.log_history[:3]
    assert first["ratio"] == pytest.approx(1, abs=1e-6) and first["kl"] == first["policy/clipfrac"] == 0
    assert second["policy/approx_kl"] > 0 and third["kl"] > 0 and second["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2", "falcon-rotary", "falcon-alibi", "t5"])
@pytest.mark.parametrize("options", [{}, {"num_layers_unfrozen": 1, "max_tokens_per_microbatch": 20}], ids=str)
def test_four_steps_have_the_naive_gradient(family, options):
    check(tiny.model(family), **options)


def test_with_lora():
    check(tiny.model(), arguments={"peft_config": LoraConfig()})


@pytest.mark.parametrize("kind", ["language model", "classifier", "padded"])
def test_with_a_separate_value_model(kind):
    critic = tiny.model("bloom" if kind == "padded" else "qwen3", seed=1, num_labels=1)
    if kind == "classifier":
        critic = AutoModelForSequenceClassification.from_config(critic.config)
    check(tiny.model(), arguments={"value_model": critic})


def test_with_per_token_rewards():
    check(
        tiny.model(),
        lambda completion_ids, **_: [[token / 99 for token in ids[:3]] for ids in completion_ids],
        cliprange_reward=2,
    )
    with pytest.raises(RewardError, match="at most one for each"):
        ppo(rewards=lambda completion_ids, **_: [[0.0] * 11 for _ in completion_ids], output_dir="long").train()


@pytest.mark.parametrize("scaling", ["running", "ref"])
def test_scores_are_clipped_and_then_scaled(scaling):
    def scales(calls):
        first, second = (np.minimum(call["rewards"], 0.6) for call in calls)
        return first.std(ddof=1), (np.append(first, second) if scaling == "running" else first).std(ddof=1)

    check(tiny.model(), scales=scales, scale_reward=scaling, cliprange_reward=0.6)


def test_a_completion_with_no_score_is_left_out():
    def some(number, **keywords):
        return [score if n < 3 else None for n, score in zip(number, spread_reward(**keywords), strict=True)]

    watches = [Watch(trainer := ppo(rewards=some, rows=rows, shuffle_dataset=False, max_steps=1)) for rows in [ROWS]]
    trainer.train()
    watches.append(Watch(trainer := ppo(rows=ROWS[:3], shuffle_dataset=False, max_steps=1)))
    trainer.train()
    assert naive.relative_error(*(watch.gradients[0] for watch in watches)) < 1e-5


def test_the_kl_coefficient_moves_once_a_pass():
    ppo(max_steps=9, per_device_train_batch_size=3, num_rollouts=6, target_kl=1e-4, horizon=6).train()
    expected = 0.05 * np.cumprod([1, 1, 0.9, 1, 0.9, 1, 1.1, 1, 1.1])  # the first rollout's KL is 0
    assert [line["kl_ctl_value"] for line in lines("out/metrics.jsonl")] == pytest.approx(expected)


@pytest.mark.parametrize("more", [{"num_layers_unfrozen": 1}, {"value_model": True}, {"peft_config": True}], ids=str)
def test_a_resume_at_every_step_is_exact(more):
    def build(**options):
        parts = {"value_model": tiny.model("qwen3"), "peft_config": LoraConfig()}
        options |= {"target_kl": 0.1, "horizon": 10, "scale_reward": "running", "per_device_train_batch_size": 2}
        options |= {"num_layers_unfrozen": more.get("num_layers_unfrozen", -1), "num_rollouts": 4, "max_steps": 7}
        return ppo(arguments={name: parts[name] for name in more if name in parts}, **options)

    unbroken = build(save_strategy="steps", save_steps=1)
    unbroken.train()
    for step in range(1, 7):
        resumed = build(output_dir=f"run{step}")
        resumed.train(f"out/checkpoint-{step}")
        assert torch.equal(naive.weights(everything(resumed)), naive.weights(everything(unbroken)))
        assert resumed.state.log_history[6]["kl_ctl_value"] == unbroken.state.log_history[6]["kl_ctl_value"] != 0.05


def test_seq_length_512_with_256_new_tokens_trains_on_falcon(said):
    rows = [{"prompt": "x" * 300}, {"prompt": ""}, {"prompt": "Short"}]
    options = {"seq_length": 512, "max_completion_length": 256, "stop_token_ids": None, "min_new_tokens": 256}
    trainer = ppo(tiny.model("falcon-rotary"), rows=rows, **options)
    trainer.train()
    assert trainer.state.log_history[0]["num_tokens"] == 256 + 1 + 5 + 3 * 256
    assert "1 cut to the 256 that seq_length=512 leaves" in said()
    with pytest.raises(ValueError, match="seq_length=256 with max_new_tokens=256"):
        PPOConfig(seq_length=256, max_new_tokens=256)


def test_the_command_saves_a_plain_model_and_its_value_head_goes_on(model_folder, said):
    with open("rows.txt", "w") as file:
        file.write("One\nTwo\n")
    flags = ["--dataset", "rows.txt", "--reward_funcs", "repetition", "--max_new_tokens", "5", "--max_steps", "2"]
    assert (
        main(
            [
                "ppo",
                "--model",
                str(model_folder),
                *flags,
                "--output_dir",
                "saved",
                "--eval_dataset",
                "rows.txt",
                "--eval_on_start",
            ]
        )
        == 0
    )
    assert not torch.equal(naive.weights(AutoModelForCausalLM.from_pretrained("saved")), naive.weights(tiny.model()))
    resumed, again = ppo("saved"), ppo("saved", seed=1)
    assert "heads start from those saved" in said() and torch.equal(naive.weights(everything(resumed)), naive.weights(everything(again)))
