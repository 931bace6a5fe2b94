"""What the plan counts from a model's modules is what autograd keeps."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig

from tests import tiny
from trunkline.model.adapters import with_new_adapter
from trunkline.model.footprint import Footprint
from trunkline.model.modes import set_checkpointing, training_mode
from trunkline.model.precision import keep_fp32_masters
from trunkline.model.probe import build_policy, freeze_trunk
from trunkline.sampling.cache import KVCache
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.modes import Decoding
from trunkline.sampling.sampler import Request
from trunkline.types import Sample, SamplingSpec

BF16, FP32 = torch.bfloat16, torch.float32


def saved_and_planned(policy, length, checkpointing=False):
    """The bytes that a forward saves for its backward pass, apart from the weights themselves."""
    rows = np.random.default_rng(0).integers(6, 200, (2, length))
    [batch], sizes = policy.batches([Sample.of([4, *row], [5]) for row in rows]), {}

    def note(tensor):
        if tiny.VOCABULARY not in tensor.shape:  # the model's own head is given no token, and its graph is dropped
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with training_mode(policy, True), policy.running(batch), hooks:
        assert policy(batch).logprobs.requires_grad
    weights, footprint = {weight.data_ptr() for weight in policy.parameters()}, Footprint(policy, "cpu", length, True)
    saved = sum(size for address, size in sizes.items() if address not in weights)
    return saved, batch.size * footprint.kept_per_token(checkpointing) + (
        0 if checkpointing else footprint.copies(False)
    )


@pytest.mark.parametrize(
    ("family", "dtype", "targets"),
    [
        ("llama", FP32, None),
        ("llama", FP32, "all-linear"),
        ("llama", BF16, ["q_proj", "v_proj"]),
        ("qwen3", BF16, None),
        ("gpt2", FP32, None),
        ("qwen3-moe", FP32, None),
        ("qwen3-moe", BF16, None),
        ("gpt-oss", FP32, None),
    ],
)
def test_the_activations_are_those_that_autograd_saves(family, dtype, targets):
    model = tiny.model(family, num_hidden_layers=6)
    if targets:
        model = with_new_adapter(model.to(dtype), LoraConfig(r=4, lora_dropout=0.1, target_modules=targets), ())
        keep_fp32_masters(model)
    saved, planned = saved_and_planned(build_policy(model, dtype), 100)
    assert planned == pytest.approx(saved, rel=0.15)


def test_autocast_s_copies_of_fp32_weights_are_counted():
    model = tiny.model(hidden_size=256, intermediate_size=512)
    saved, planned = saved_and_planned(build_policy(model, BF16), 2)
    in_blocks = sum(weight.numel() for weight in model.model.layers.parameters())
    assert saved > 2 * in_blocks and planned == pytest.approx(saved, rel=0.05)
    assert Footprint(build_policy(model.to(BF16), BF16), "cpu").copies(False) == 0


class Routed(torch.nn.Module):
    """Has a module for each expert, as remote code does. A token goes to two of the sixteen."""

    def __init__(self, mlp):
        super().__init__()
        self.experts = torch.nn.ModuleList(deepcopy(mlp) for _ in range(16))

    def forward(self, states):
        return self.experts[3](states * 2) + self.experts[9](states * 3)


def test_only_the_experts_that_a_token_takes_are_counted():
    model = tiny.model(num_hidden_layers=6, num_experts_per_tok=2)
    for block in model.model.layers:
        block.mlp = Routed(block.mlp)
    saved, planned = saved_and_planned(build_policy(model), 100)
    assert planned == pytest.approx(saved, rel=0.15)


def test_a_frozen_trunk_and_checkpointed_blocks_keep_less():
    freeze_trunk(policy := build_policy(tiny.model(num_hidden_layers=8)), 2)
    saved, planned = saved_and_planned(policy, 100)
    assert planned == pytest.approx(saved, rel=0.15)
    set_checkpointing(model := tiny.model(num_hidden_layers=8), True)
    saved, planned = saved_and_planned(build_policy(model), 100, checkpointing=True)
    assert planned == pytest.approx(saved, rel=0.15)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_the_sampler_s_cache_and_copies_are_counted(family, monkeypatch):
    policy = build_policy(tiny.model(family), BF16)
    footprint, sampler = Footprint(policy, "cpu"), build_sampler(policy, str)
    casts = [cast for cast in Decoding(policy).casts if cast.ndim == 2]
    assert footprint.sampling_copies() == sum(weight.nbytes for weight in casts)

    sizes, copy = [], KVCache.copy  # which is called in every step
    monkeypatch.setattr(KVCache, "copy", lambda cache, moves: sizes.append(cache.nbytes) or copy(cache, moves))
    sampler.sample([Request(tuple(range(4, 24)), 3, (0,))], SamplingSpec(10, min_new_tokens=10))
    assert max(sizes) == (20 + 3 * 10) * footprint.cache_per_token


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("lfm2-hybrid", {}),
        ("qwen3.5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("nemotron-h", {"mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 128}),
        ("mamba", {"state_size": 16}),
    ],
)
def test_the_activations_of_recurrent_layers_of_a_real_shape_are_those_that_autograd_saves(family, sizes):
    saved, planned = saved_and_planned(build_policy(tiny.model(family, hidden_size=128, **sizes)), 255)
    assert planned == pytest.approx(saved, rel=0.15)
