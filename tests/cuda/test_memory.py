"""Quantised weights, 8-bit optimizers, and running out of the card's memory."""

import gc
import re
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests import naive, runs, tiny
from trunkline import Engine
from trunkline.model.probe import build_policy
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.sampler import Request
from trunkline.types import SamplingSpec

BITS = ["load_in_4bit", "load_in_8bit"]
IDS = np.random.default_rng(0).integers(4, 200, (64, 250)).tolist()


@pytest.fixture
def base():
    pytest.importorskip("bitsandbytes")
    tiny.model("qwen3", hidden_size=64, intermediate_size=128).bfloat16().save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return "base"


@pytest.fixture
def leave_room():
    """Holds this process to what it has taken so far and some megabytes more."""

    def limit(megabytes):
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + megabytes * 1e6) / total)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("bits", BITS)
def test_a_quantised_run_has_the_gradient_that_stock_peft_gives_its_saved_adapter(base, bits):
    quantization = BitsAndBytesConfig(**{bits: True})
    lora = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    arguments = {"peft_config": lora, "quantization_config": quantization}
    options = {"use_cpu": False, "bf16": False, "model_init_kwargs": {"dtype": "float32"}}
    trainer = runs.sft([{"input_ids": IDS[0]}], base, arguments=arguments, **options)
    trainer.save_model("adapter")
    ours, ids = runs.first_gradient(trainer), torch.tensor(IDS[:1], device="cuda")
    frozen = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization, dtype=torch.float32)
    stock = PeftModel.from_pretrained(frozen, "adapter", is_trainable=True).train()
    stock(ids, labels=ids).loss.backward()
    assert naive.relative_error(ours, naive.gradient(stock)) < (1e-4 if bits == "load_in_4bit" else 2e-2)


@pytest.mark.parametrize("bits", BITS)
def test_grpo_on_a_quantised_base_stays_on_the_tree(base, bits, said):
    loading = {"quantization_config": BitsAndBytesConfig(**{bits: True})}
    lora = LoraConfig(target_modules="all-linear")
    trainer = runs.grpo(base, peft_config=lora, use_cpu=False, model_init_kwargs=loading, max_completion_length=24)
    trainer.train()
    assert all(step["grad_norm"] > 0 for step in trainer.state.log_history[:2])
    assert not re.search("padded|faster path", said())
    assert bits == "load_in_8bit" or "because" not in said()  # 8-bit layers wait for the host, and no graph can


@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"])
def test_a_bitsandbytes_optimizer_resumes_exactly(base, optim):
    tiny.model(hidden_size=256, intermediate_size=512).save_pretrained(base)  # small tensors are not paged
    options = {"optim": optim, "max_steps": 2, "save_strategy": "steps", "save_steps": 1, "full_determinism": True}
    (unbroken := runs.sft([{"input_ids": IDS[0]}], base, use_cpu=False, **options)).train()
    shutil.rmtree("out/checkpoint-2")
    (resumed := runs.sft([{"input_ids": IDS[0]}], base, use_cpu=False, **options)).train(resume_from_checkpoint=True)
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


def test_an_update_that_runs_out_of_memory_is_repeated_with_the_same_gradient(leave_room, said):
    def trainer(folder):
        rows, model = [{"input_ids": ids} for ids in IDS], tiny.model(intermediate_size=4096)
        options = {"per_device_train_batch_size": 64, "max_tokens_per_microbatch": 16384, "bf16": False}
        return runs.sft(rows, model, output_dir=folder, use_cpu=False, **options)

    expected, short = runs.first_gradient(trainer("roomy")), trainer("short")
    leave_room(600)
    assert naive.relative_error(runs.first_gradient(short), expected) < 1e-4
    assert "Out of memory" in said()


def test_an_engine_that_runs_out_of_memory_keeps_the_gradient_of_its_earlier_call(leave_room, said):
    def gradient(megabytes):
        options = {"processing_class": tiny.tokenizer(), "max_tokens_per_microbatch": 16384, "bf16": False}
        engine = Engine(tiny.model(intermediate_size=4096), **options)
        engine.forward_backward(
            engine.encode(IDS[:2]), lambda batch: batch.sum_by_sample(batch.logprobs).square().sum()
        )
        leave_room(megabytes)
        engine.forward_backward(engine.encode(IDS), lambda batch: -batch.logprobs.sum())
        return naive.gradient(engine.model)

    expected = gradient(4000)
    assert "Out of memory" not in said()
    assert naive.relative_error(gradient(600), expected) < 1e-4 and "Out of memory" in said()


def test_a_sampler_that_runs_out_of_memory_draws_the_same_tokens(leave_room, said):
    def tokens(sampler):
        requests = [Request(tuple(ids[:8]), 4, (number,)) for number, ids in enumerate(IDS)]
        return [one.ids.tolist() for group in sampler.sample(requests, SamplingSpec(200)) for one in group]

    policy = build_policy(tiny.model(head_dim=256, num_key_value_heads=4, initializer_range=0.02).cuda())
    expected, short = tokens(build_sampler(policy, str)), build_sampler(policy, str)
    leave_room(600)
    same = [ours == theirs for ours, theirs in zip(tokens(short), expected, strict=True)]
    assert np.mean(same) > 0.95  # another batch size rounds otherwise, which can tip a rare draw
    assert "Out of memory while sampling" in said()
