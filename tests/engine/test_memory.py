"""Running out of memory, as a hook raises it wherever a forward holds too many tokens."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests import naive, tiny
from tests.runs import Gradients, grpo
from tests.sampling.test_samplers import RAGGED, REQUESTS, decode, sample, tokens
from trunkline import SFTConfig, SFTTrainer, TrunklineError
from trunkline.engine.strategies.single import Strategy
from trunkline.model.probe import build_policy
from trunkline.sampling.sampler import sequences_of
from trunkline.sampling.tree_sampler import TreeSampler
from trunkline.types import Sample

IDS = np.random.default_rng(0).integers(4, 200, (8, 20))


def limit(model, too_much, error=None):
    def hook(_, inputs, output):
        if too_much(output.shape[1]):
            raise error or torch.OutOfMemoryError("CUDA out of memory.")

    model.get_input_embeddings().register_forward_hook(hook)


def sft(model, budget, folder="out", **options):
    gradients = Gradients()
    options = {"max_steps": 2, "per_device_train_batch_size": 8, "use_cpu": True, "save_steps": 1} | options
    trainer = SFTTrainer(
        model,
        args=SFTConfig(folder, max_tokens_per_microbatch=budget, **options),
        train_dataset=[{"input_ids": ids} for ids in IDS.tolist()],
        processing_class=tiny.tokenizer(),
        callbacks=[gradients],
    )
    return trainer, gradients.seen


def test_an_update_is_made_again_from_no_gradient_and_the_same_dropout(caplog):
    model, passes = tiny.model("gpt2", resid_pdrop=0.3), iter(range(99))
    expected, wanted = sft(tiny.model("gpt2", resid_pdrop=0.3), 40, "expected")
    expected.train()
    trainer, seen = sft(model, 80)
    limit(model, lambda size: torch.is_grad_enabled() and next(passes) == 1)
    trainer.train()
    assert len(seen) == 2 and all(map(torch.equal, seen, wanted))
    assert caplog.text.count("goes from 80 to 40") == 1
    assert any('"budget": 40' in path.read_text() for path in Path("out/checkpoint-1").rglob("*.json"))


def test_the_budget_is_halved_until_an_update_fits():
    model, seen, wanted = tiny.model(), Gradients(), Gradients()
    grpo(callbacks=[wanted], max_steps=1, output_dir="expected").train()
    trainer, sizes = grpo(model, callbacks=[seen], max_steps=1), []

    def too_much(size):
        sizes.extend([size] * torch.is_grad_enabled())
        return torch.is_grad_enabled() and size > sizes[0] * 0.6

    limit(model, too_much)
    trainer.train()
    assert len(sizes) > 2 and naive.relative_error(seen.seen[0], wanted.seen[0]) < 1e-5


def test_a_sample_that_does_not_fit_alone_is_an_error():
    model = tiny.model()
    trainer, _ = sft(model, 80)
    limit(model, lambda size: size > 15)
    with pytest.raises(TrunklineError, match=r"only one sample or pair, of up to \d+ tokens.*gradient_checkpointing"):
        trainer.train()


def test_an_optimizer_whose_state_does_not_fit_is_an_error():
    trainer, _ = sft(tiny.model(), 80)
    trainer.optimizer.register_step_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(TrunklineError, match=r"optimizer's step.*LoRA"):
        trainer.train()


def test_a_strategy_that_wraps_the_model_says_what_to_resume_with(monkeypatch):
    model = tiny.model()
    monkeypatch.setattr(Strategy, "can_stop_in_a_pass", False)
    trainer, _ = sft(model, 80)
    limit(model, lambda size: size > 50)
    with pytest.raises(TrunklineError, match="max_tokens_per_microbatch=40"):
        trainer.train()


def failed_cpu_allocation():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    return raised.value


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.2 GiB, other allocations: 0.7 GiB)."),
        RuntimeError("Invalid buffer size: 19.38 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("CUDA error: out of memory"),
        failed_cpu_allocation(),
    ],
    ids=["cuda", "mps", "mps buffer", "cublas", "driver", "cpu"],
)
def test_scoring_halves_the_budget(error):
    policy, samples = build_policy(tiny.model()), [Sample.of(ids[:3], ids[3:]) for ids in IDS]
    expected = policy.score(samples)
    limit(policy.model, lambda size: size > 60, error)
    for ours, theirs in zip(policy.score(samples), expected, strict=True):
        assert np.allclose(ours.logprobs, theirs.logprobs, atol=1e-5)
    assert policy.budget == 64


def test_another_runtime_error_is_not_retried():
    policy = build_policy(tiny.model())
    limit(policy.model, lambda size: size > 60, RuntimeError("CUDA error: an illegal memory access was encountered"))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        policy.score([Sample.of(ids[:3], ids[3:]) for ids in IDS])


@pytest.mark.parametrize("burst", [0, 4])
def test_the_sampler_starts_unfinished_rows_again_with_fewer_at_once(burst):
    sampler, calls = TreeSampler(build_policy(tiny.model()), decode, 99, 10**6), iter(range(10**6))
    expected, sampler.steps_per_sync = sample(sampler), burst
    limit(sampler.policy.model, lambda _: next(calls) in (20, 30))
    assert tokens(sample(sampler)) == tokens(expected)
    assert sampler.max_rows <= 4 and sampler.max_tokens == 10**6 // 4


@pytest.mark.parametrize(("resumable", "message"), [(False, "one completion"), (True, "several turns")])
def test_what_the_sampler_cannot_start_again_is_an_error(resumable, message):
    sampler, rows = TreeSampler(build_policy(tiny.model()), decode, 99, 10**6), sequences_of(REQUESTS[0])
    limit(sampler.policy.model, lambda _: True)
    for row in rows:
        row.resumable = resumable
    with sampler.open(RAGGED) as stream, stream.running(), pytest.raises(TrunklineError, match=message):
        stream.submit(rows)
        while stream.ready:
            stream.step()
