"""Loss scaling under fp16, on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn

from tests import naive, tiny
from tests.runs import Gradients, first_gradient, lines, sft
from trunkline.engine.strategies import single
from trunkline.model.head import Head

ROWS = [{"input_ids": [5, 6]}]  # one target, so its logit's gradient is near 1, and 65,536 times that overflows


def scales(folder="out"):
    return [line["loss_scale"] for line in lines(f"{folder}/metrics.jsonl")]


def test_an_update_that_overflows_is_repeated_at_a_lower_scale_with_the_same_dropout():
    def gradient(**options):
        return first_gradient(sft(ROWS, tiny.model("gpt2", resid_pdrop=0.3), **options))

    assert naive.relative_error(gradient(fp16=True), gradient(output_dir="full")) < 1e-2
    [line] = lines("out/metrics.jsonl")
    assert line["skipped_steps"] == 0 and line["loss_scale"] < 2**16


def test_the_norm_and_the_clipping_are_unscaled_when_the_optimizer_holds_only_some_weights():
    def run(folder, **options):
        model, gradients = tiny.model(), Gradients()
        arguments = {"optimizers": (torch.optim.SGD(model.lm_head.parameters(), 0.1), None), "callbacks": [gradients]}
        sft(ROWS, model, arguments=arguments, output_dir=folder, max_grad_norm=0.5, **options).train()
        return gradients.seen[0], lines(f"{folder}/metrics.jsonl")[0]["grad_norm"]

    (half, half_norm), (full, full_norm) = run("half", fp16=True), run("full")
    assert naive.relative_error(half, full) < 1e-2 and half_norm == pytest.approx(full_norm, 1e-2)


@pytest.mark.parametrize("side", ["forward", "backward"])
def test_what_no_scale_cures_is_reported_and_leaves_the_scale_alone(side, said):
    model, passes = tiny.model(), []
    trainer = sft(ROWS, model, fp16=True, max_steps=3, learning_rate=0)

    def poison(values):
        passes.append(trainer.state.global_step)
        return values * torch.nan if trainer.state.global_step == 1 else values

    if side == "forward":
        model.model.norm.register_forward_hook(lambda _, __, output: poison(output))
    else:
        model.model.norm.weight.register_hook(poison)
    trainer.train()
    assert [line["skipped_steps"] for line in lines("out/metrics.jsonl")] == [0, 1, 1] and len(set(scales())) == 1
    assert "Step 2 was skipped" in said() and (passes.count(1) == 1) == (side == "forward")


def test_one_steep_update_lowers_the_scale_of_later_ones_by_a_single_step(monkeypatch):
    def steepen(_, __, output):
        if output.requires_grad and trainer.state.global_step == 1:
            output.register_hook(lambda gradient: gradient * 1e5)

    monkeypatch.setattr(single, "INITIAL", 1024.0)
    model = tiny.model()
    trainer = sft(ROWS, model, fp16=True, max_steps=3, learning_rate=0)
    model.model.norm.register_forward_hook(steepen)
    trainer.train()
    first, steep, last = scales()
    assert (first, last) == (1024, 256) and steep < 4


def test_the_scale_grows_and_a_resume_continues_it(monkeypatch):
    monkeypatch.setattr(single, "GROWTH_INTERVAL", 2)
    monkeypatch.setattr(single, "INITIAL", 4.0)
    options = {"fp16": True, "max_steps": 5, "save_strategy": "steps", "save_steps": 3}
    (unbroken := sft(ROWS, **options)).train()
    (resumed := sft(ROWS, output_dir="resumed", **options)).train("out/checkpoint-3")
    assert scales() == [4, 4, 8, 8, 16] and scales("resumed")[-2:] == [8, 16]
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


def test_the_state_of_torchs_scaler_loads():
    scale = single.LossScale(enabled=True)
    scale.load_state_dict(torch.amp.GradScaler("cpu", init_scale=512.0).state_dict())
    assert scale.value == 512


def test_the_head_keeps_the_gradient_of_a_large_update_only_when_scaled():
    torch.manual_seed(0)
    layer, hidden, target = nn.Linear(16, 30_000, bias=False), 5 * torch.randn(4, 16), np.arange(4)
    count = 100_000  # targets in the update

    def gradient(scale):
        layer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            logprobs = Head(layer, layer.out_features).score(hidden, np.arange(4), target, 1.0)[0]
        (logprobs.sum() * scale / count).backward()
        return layer.weight.grad[4:] / scale  # the rows of the tokens that are no target

    [exact] = torch.autograd.grad(layer(hidden).log_softmax(-1)[target, target].sum() / count, layer.weight)
    assert naive.relative_error(gradient(single.INITIAL), exact[4:]) < 1e-2
    assert naive.relative_error(gradient(1), exact[4:]) > 0.1
