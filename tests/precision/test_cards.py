"""The precision that a run chooses on each kind of device, here a simulated one."""

import pytest
import torch
from peft import LoraConfig

from tests import naive, runs, tiny
from tests.device.simulated import A100, T4, simulated
from tests.precision import loud
from tests.saved.trips import publish, trainer_of
from trunkline import SFTConfig
from trunkline.cli import scorer
from trunkline.cli.main import main
from trunkline.engine.setup import Setup
from trunkline.errors import TrunklineError

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def on_the_card(model, method="SFT", **options):
    return trainer_of(method, model, LoraConfig(r=2, target_modules="all-linear"), use_cpu=False, **options)


def frozen_types(trainer):
    return {weight.dtype for weight in trainer.model.parameters() if not weight.requires_grad}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(publish(None, tmp_path_factory.mktemp("base"), tiny.model().bfloat16()))


@pytest.mark.parametrize(
    ("kind", "capability", "options", "dtype"),
    [
        ("cuda", A100, {}, BF16),
        ("cuda", A100, {"fp16": False}, BF16),
        ("cuda", A100, {"bf16": False}, FP32),
        ("cuda", T4, {}, FP16),
        ("cuda", T4, {"bf16": False}, FP32),
        ("cuda", T4, {"fp16": False}, FP32),
        ("cuda", T4, {"bf16": False, "fp16": True}, FP16),
        ("cuda", T4, {"deepspeed": {"zero_optimization": {"stage": 2}}}, FP32),
        ("mps", None, {}, FP32),
    ],
)
def test_the_default_precision_suits_the_device(base, kind, capability, options, dtype):
    with simulated(kind, capability=capability):
        assert Setup(base, SFTConfig("out", **options)).dtype == dtype


@pytest.mark.parametrize("given_as", ["name", "name and dtype", "object"])
def test_a_bfloat16_model_trains_in_float16_with_loss_scaling_on_a_t4(base, given_as):
    options = {"model_init_kwargs": {"dtype": "auto"}} if given_as == "name and dtype" else {}
    exact = runs.first_gradient(trainer_of("SFT", base, LoraConfig(r=2, target_modules="all-linear"), output_dir="cpu"))
    with simulated(capability=T4):
        trainer = on_the_card(tiny.model().bfloat16() if given_as == "object" else base, **options)
        assert frozen_types(trainer) == {FP16} and trainer._strategy.scaler.enabled
        assert naive.relative_error(runs.first_gradient(trainer), exact) < 0.02


def test_bf16_is_refused_on_a_t4(base):
    with simulated(capability=T4), pytest.raises(TrunklineError, match="this GPU has no bfloat16"):
        on_the_card(base, bf16=True)


def test_a_model_that_overflows_float16_computes_in_float32_on_a_t4(said):
    folder = loud.published(spike=1e6)
    with simulated(capability=T4):
        trainer = on_the_card(folder, "GRPO", max_steps=1, logging_steps=1)
        trainer.train()
    assert "computes in float32, because its activations overflow float16" in said()
    assert frozen_types(trainer) == {FP32} and trainer.state.log_history[0]["grad_norm"] > 0


@pytest.mark.parametrize(("capability", "dtype"), [(A100, BF16), (T4, FP16)])
def test_sampling_alone_holds_the_model_in_half_precision(base, capability, dtype, monkeypatch, tmp_path):
    built, build = [], scorer.build_policy
    monkeypatch.setattr(scorer, "build_policy", lambda model, dtype: built.append(model) or build(model, dtype))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Rain is"}\n')
    with simulated(capability=capability):
        main(
            [
                "sample",
                "--model",
                base,
                "--dataset",
                "rows.jsonl",
                "--max_completion_length",
                "2",
                "--output",
                "out.jsonl",
            ]
        )
    assert {weight.dtype for weight in built[0].parameters()} == {dtype}


def test_the_tf32_option_acts_while_training_and_torchs_older_getters_see_it(base):
    seen = []

    def reward(completions, **_):
        seen.append((torch.backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()))
        return list(range(len(completions)))

    with simulated():
        trainer = runs.grpo(base, reward, use_cpu=False, bf16=False, tf32=True, max_steps=1, max_completion_length=2)
        trainer.train()
        assert trainer.engine.policy.rounding == FP16
    assert seen[-1] == (True, "high") and not torch.backends.cuda.matmul.allow_tf32
