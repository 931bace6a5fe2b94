"""Every method and both samplers in half precision, on a model whose values are as large as real ones."""

import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from tests import naive, runs, tiny
from tests.precision import loud
from tests.saved.trips import CHATS, METHODS, trainer_of
from trunkline import IterativeSFTConfig, IterativeSFTTrainer
from trunkline.model import probe
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.sampler import Request
from trunkline.types import SamplingSpec

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
GRADIENT_ERROR = {
    "bf16": 0.5,
    "fp16": 0.0625,
}  # rounding the large queries and keys costs much, and 8 times less in fp16
GAP = {"bf16": 0.03, "fp16": 0.004}  # between sampler and trainer, in nats a token
SAMPLED = ("GRPO", "RLOO", "PPO", "RFT")
STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no"}
EITHER = pytest.mark.parametrize("precision", TYPES)
WEIGHTS = pytest.mark.parametrize("weights", ["lora", "all"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(loud.published(tmp_path_factory.mktemp("loud")))


def adapter(weights):
    return LoraConfig(r=4, target_modules="all-linear") if weights == "lora" else None


def test_the_model_is_as_loud_as_real_ones():
    model, scores = loud.model().float(), []
    attention = model.model.layers[1].self_attn
    attention.q_proj.register_forward_hook(lambda _, x, query: scores.append(query[0, :, :16]))
    attention.k_proj.register_forward_hook(lambda _, x, key: scores.append(key[0, :, :16]))
    output = model(
        torch.tensor([tiny.tokenizer().apply_chat_template(CHATS[0])["input_ids"]]), output_hidden_states=True
    )
    assert 50 < (scores[0] * scores[1]).sum(-1).mean() * attention.scaling < 70
    assert output.hidden_states[1].abs().max() > 2000 and output.logits.max() > 12


@pytest.mark.parametrize("precision", TYPES)
def test_the_gradient_is_as_exact_as_that_of_the_stock_model_under_autocast(base, precision):
    rows = [tiny.tokenizer().apply_chat_template(chat)["input_ids"] for chat in CHATS]
    stock = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    exact = naive.supervised_gradient(stock, [(ids, ids) for ids in rows])
    with torch.autocast("cpu", TYPES[precision], cache_enabled=False):
        theirs = naive.supervised_gradient(stock, [(ids, ids) for ids in rows])
    ours = runs.first_gradient(runs.sft([{"input_ids": ids} for ids in rows], base, **{precision: True}))
    assert 1e-5 < naive.relative_error(ours, exact) < 1.2 * naive.relative_error(theirs, exact)


@EITHER
@WEIGHTS
@pytest.mark.parametrize("method", [name for name in METHODS if name not in SAMPLED])
def test_an_offline_method_follows_its_fp32_gradient(base, method, weights, precision):
    def gradient(**options):
        trainer = trainer_of(method, base, adapter(weights), **STEP | options)
        if method == "Reward":  # a new head's random values depend on the type that it is made in
            head = next(
                weight for name, weight in trainer.model.named_parameters() if "score" in name and weight.requires_grad
            )
            head.data = torch.linspace(-0.1, 0.1, head.numel()).view_as(head)
        return runs.first_gradient(trainer)

    assert 1e-5 < naive.relative_error(gradient(**{precision: True}), gradient()) < GRADIENT_ERROR[precision]


@EITHER
@WEIGHTS
@pytest.mark.parametrize("sampler", ["built in", "padded"])
@pytest.mark.parametrize("method", SAMPLED)
def test_an_online_method_follows_its_fp32_gradient(base, method, sampler, weights, precision, monkeypatch):
    if sampler == "padded":
        monkeypatch.setattr(probe, "config_failure_reason", lambda policy: "the test says so")

    def step(**options):
        # At this temperature rounding does not change what is drawn, so both runs train on the same completions.
        trainer = trainer_of(method, base, adapter(weights), **STEP | options, temperature=3000.0, seed=1)
        assert sampler in trainer.engine.sampler.name
        return runs.first_gradient(trainer), trainer.state.log_history[0]

    (half, logged), (full, _) = step(**{precision: True}), step()
    # Rounding switches some of the value head's ReLUs, and the error from that shrinks only as its square root.
    limit = (GRADIENT_ERROR[precision] / 2) ** 0.5 if method == "PPO" else GRADIENT_ERROR[precision]
    assert 1e-5 < naive.relative_error(half, full) < limit
    assert not logged.get("skipped_steps")


@EITHER
@WEIGHTS
def test_iterative_sft_follows_its_fp32_gradient(base, weights, precision):
    def gradient(**options):
        config = IterativeSFTConfig("out", use_cpu=True, max_grad_norm=0, **STEP | options)
        trainer = IterativeSFTTrainer(base, config, peft_config=adapter(weights), callbacks=[seen := runs.Gradients()])
        trainer.step(texts=["<|start|>Rain is wet.", "<|start|>Count: one two"])
        return seen.seen[0]

    assert 1e-5 < naive.relative_error(gradient(**{precision: True}), gradient()) < GRADIENT_ERROR[precision]


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("held_in", ["half", "fp32"])
@pytest.mark.parametrize("path", ["steps", "bursts", "padded"])
def test_each_sampler_agrees_with_the_trainer(base, path, held_in, precision):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=TYPES[precision] if held_in == "half" else torch.float32)
    policy = probe.build_policy(model, TYPES[precision])
    assert policy.fallback is None
    policy.fallback = "the test says so" if path == "padded" else None
    sampler = build_sampler(policy, tiny.tokenizer().decode)
    sampler.steps_per_sync = 8 * (path == "bursts")
    prompts = [
        tuple(tiny.tokenizer().apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]) for chat in CHATS
    ]
    groups = sampler.sample([Request(prompt, 4, (at,)) for at, prompt in enumerate(prompts)], SamplingSpec(24))
    samples = [sample for group in groups for sample in group]
    gaps = [
        sample.sampler_logprobs - scored.logprobs for sample, scored in zip(samples, policy.score(samples), strict=True)
    ]
    assert np.abs(np.concatenate(gaps)).mean() < GAP[precision]
