"""LoRA on fused experts, against stock PEFT, and the precision that experts compute in."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from tests import naive, runs, tiny
from tests.experts import mixtures
from tests.experts.mixtures import likelihood
from trunkline.cli.main import main
from trunkline.model import expert_layers

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


class Operations(TorchDispatchMode):
    """Notes the name of each operation, and its result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.seen.append((operation.__name__.partition(".")[0], result))
        return result

    def of(self, name):
        return [result for seen, result in self.seen if name in seen]


def trained(model, targets=EXPERTS, **options):
    engine = mixtures.engine(
        model, peft_config=LoraConfig(r=2, target_modules=[], target_parameters=targets), **options
    )
    engine.forward_backward(mixtures.rows(), likelihood, count=10)
    engine.optim_step(learning_rate=0.1)
    return engine


@pytest.mark.slow
@pytest.mark.parametrize("family", mixtures.NAMED)
def test_an_adapter_on_experts_trains_samples_saves_and_merges(family):
    mixtures.model(family).save_pretrained("base")
    engine, rows = trained("base", gradient_checkpointing=True), mixtures.rows()
    engine.save_model("adapter")
    base = AutoModelForCausalLM.from_pretrained("base")
    before = np.concatenate([naive.logprobs(base, row).detach() for row in rows])
    np.testing.assert_allclose(np.concatenate(engine.logprobs(rows, reference=True)), before, atol=1e-4)

    stock = PeftModel.from_pretrained(base, "adapter", is_trainable=True).eval()
    engine.forward_backward(rows, likelihood, count=10)
    assert naive.relative_error(naive.gradient(engine.model), mixtures.stock_gradient(stock, rows, 0)[0]) < 2e-5
    [[sample]] = engine.sample([[5, 6, 7]], max_new_tokens=4)
    np.testing.assert_allclose(sample.sampler_logprobs, naive.logprobs(stock, sample).detach(), atol=1e-4)

    assert not main(["merge", "adapter", "--output_dir", "merged"])
    merged = AutoModelForCausalLM.from_pretrained("merged")
    after, adapted = (np.concatenate([naive.logprobs(one, row).detach() for row in rows]) for one in (merged, stock))
    assert np.abs(after - adapted).max() < 1e-4 < 1e-2 < np.abs(after - before).max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sampling_merges_the_adapter_once_and_gives_the_same_numbers(dtype, monkeypatch):
    engine = trained(mixtures.model().to(dtype), [*EXPERTS, "mlp.gate.weight"], router_replay=True)
    engine.sample([[5]], max_new_tokens=1)  # it builds the sampler

    def sample(length=6):
        engine.sampling.calls = 0
        with Operations() as operations:
            [[found]] = engine.sample([[5, 6, 7]], max_new_tokens=length, min_new_tokens=length)
        return found, sum(result.shape == (8, 32, 16) for result in operations.of("baddbmm"))  # merges of down_proj

    fast, few = sample()
    assert sample(2)[1] == few
    monkeypatch.setattr(expert_layers, "free_bytes", lambda device: 0)
    slow, many = sample()
    assert many > few > 0
    assert np.array_equal(fast.sampler_logprobs, slow.sampler_logprobs) and np.array_equal(fast.routes, slow.routes)


@pytest.mark.parametrize("room", [0, 10**9])
def test_an_adapter_on_a_linear_layers_weight_reaches_the_sampler(room, monkeypatch):
    monkeypatch.setattr(expert_layers, "free_bytes", lambda device: room)
    engine = trained(tiny.model(), ["mlp.up_proj.weight"], bf16=True)
    [[sample]] = engine.sample([[5, 6, 7]], max_new_tokens=8)
    now, before = (engine.logprobs([sample], reference=reference)[0] for reference in (False, True))
    assert np.abs(sample.sampler_logprobs - now).mean() < np.abs(before - now).mean() / 5


def test_the_command_line_adapts_experts():
    mixtures.model("gpt_oss").save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    with open("rows.jsonl", "w") as file:
        file.write('{"text": "Rain is wet."}\n')
    flags = "sft --model base --dataset rows.jsonl --output_dir out --use_cpu --max_steps 1 --use_peft"
    assert not main([*flags.split(), "--lora_target_parameters", *EXPERTS])
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "out")
    moved = [name for name, weight in stock.named_parameters() if "lora_B" in name and weight.any()]
    assert sum(".experts." in name for name in moved) == 4 and "aux_loss" in runs.lines("out/metrics.jsonl")[0]


def test_trained_experts_compute_in_half_precision_and_keep_fp32_gradients():
    model, rows = mixtures.model(num_experts_per_tok=8), mixtures.rows()  # so that rounding changes no route
    expected = mixtures.stock_gradient(model, rows, 0)[0]
    engine = mixtures.engine(model, bf16=True)
    engine.sample([[5]], max_new_tokens=1)
    with Operations() as operations:
        engine.forward_backward(rows, likelihood, count=10)
        engine.sample([[5]], max_new_tokens=2)
    assert {result.dtype for result in operations.of("grouped_mm")} == {torch.bfloat16}
    assert model.model.layers[0].mlp.experts.down_proj.grad.dtype == torch.float32
    assert naive.relative_error(naive.gradient(model), expected) < 0.05
