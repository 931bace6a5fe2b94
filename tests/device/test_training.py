"""Training on a simulated device: how often the host waits, and the paths that only an accelerator takes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.launches import optimizer_step
from tests import naive, runs, tiny
from tests.device.simulated import simulated
from tests.device.test_methods import COMPLETIONS, METHODS, build, on, save_models, unprobed
from trunkline.model.probe import build_policy
from trunkline.tree import attention
from trunkline.tree.attention import LayerSpec, TreeAttention, Window
from trunkline.tree.layout import build_tree
from trunkline.types import Sample

slow = pytest.mark.slow


@pytest.mark.parametrize(("method", "syncs"), [pytest.param("SFT", 4, marks=slow), ("DPO", 6)])
def test_a_step_has_a_few_syncs_whatever_its_layers_and_passes(method, syncs):
    """They read the metrics and the gradient's norm, and start and stop the clock of each phase."""
    for layers, passes in ((1, 1), (2, 4)):
        assert optimizer_step("cuda", method, layers, 10, passes, max_grad_norm=0).syncs.total() == syncs


@slow
@pytest.mark.parametrize("method", METHODS)
def test_no_method_waits_for_the_gpu_between_its_passes(method):
    save_models("llama")
    counted = []
    for budget in (4096, 8):
        with on("cuda") as device, unprobed():
            options = {"max_steps": 1, "save_strategy": "no", "max_grad_norm": 0, "max_tokens_per_microbatch": budget}
            trainer = build(method, folder=f"out-{budget}", **options)
            with device.counting() as counts:
                trainer.train()
        counted.append({line: n for line, n in counts.syncs.items() if not line.startswith("rollout")})
    assert counted[0] == counted[1]


@slow
@pytest.mark.parametrize(("kind", "most"), [("cuda", 110), ("mps", 160)])
def test_a_layer_takes_few_launches_on_short_and_long_rows(kind, most):
    def per_layer(length):
        one, two = (optimizer_step(kind, "SFT", layers, length, 1).launches.total() for layers in (1, 2))
        return two - one

    assert max(per_layer(20), per_layer(50)) <= most


@pytest.mark.parametrize("family", ["qwen3", pytest.param("gemma2", marks=slow)])
def test_fused_norms_give_the_stock_gradient(family):
    rows = [([5, 6, 7, 8, 9],) * 2]
    models = [tiny.model(family) for _ in range(2)]
    for weight in (weight for model in models for name, weight in model.named_parameters() if "norm" in name):
        weight.data += torch.linspace(-0.5, 0.5, len(weight))
    expected = naive.supervised_gradient(models[0], rows)
    with simulated() as device:
        trainer = runs.sft([{"input_ids": rows[0][0]}], models[1], use_cpu=False, bf16=False)
        with device.counting() as counts:
            assert naive.relative_error(runs.first_gradient(trainer), expected) < 1e-4
    assert any("fast_layers" in line for line in counts.launches)


def test_scoring_many_micro_batches_waits_once():
    samples = [Sample.of(ids[:3], ids[3:]) for ids in np.random.default_rng(0).integers(4, 200, (4, 20))]
    model = tiny.model()
    expected = [naive.logprobs(model, sample).detach().numpy() for sample in samples]
    with simulated() as device:
        policy = build_policy(model.to("cuda"))
        policy.budget = 20
        with device.counting() as counts:
            scored = policy.score(samples)
    assert np.allclose([one.logprobs for one in scored], expected, atol=1e-5) and counts.syncs.total() == 1


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12).map(np.array), min_size=1, max_size=8),
    st.sampled_from([None, Window(3), Window(4, chunked=True)]),
    st.sampled_from([None, 0.7]),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_batched_blocks_give_the_values_and_gradients_of_single_ones(sequences, window, softcap, block, cached):
    tree = build_tree(sequences)
    past = int(cached and tree.ends[0] == len(tree))  # a root that all the sequences share

    def attend(device):
        generator = torch.Generator().manual_seed(0)
        shapes = [(1, 4, len(tree) - past, 8), *[(1, 2, len(tree), 8)] * 2]
        inputs = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]
        output = TreeAttention(tree, past, fast_layers=False)(*inputs, LayerSpec(0.3, window, softcap))
        return torch.cat([x.flatten().cpu() for x in (output, *torch.autograd.grad(output.square().sum(), inputs))])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "MIN_BLOCK", block)
        expected = attend("cpu")
        with simulated("mps"):
            assert torch.allclose(attend("mps"), expected, atol=1e-4)


def test_a_row_of_many_blocks_takes_few_attention_calls_and_little_padding(monkeypatch):
    random = np.random.default_rng(0)
    prompts = [random.integers(0, 1000, random.integers(50, 400)) for _ in range(8)]
    tree = build_tree([np.append(p, random.integers(0, 1000, random.integers(20, 300))) for p in prompts * 8])
    pairs = {"cpu": [], "mps": []}

    def attend(query, key, *_):
        pairs[query.device.type].append(len(query) * query.shape[2] * key.shape[2])
        return query

    monkeypatch.setattr(attention, "_attend", attend)
    with simulated("mps"):
        for device in pairs:
            TreeAttention(tree, fast_layers=False)(*torch.zeros(3, 1, 1, len(tree), 2, device=device), LayerSpec(1.0))
    assert (len(pairs["cpu"]), len(pairs["mps"])) == (68, 7) and sum(pairs["mps"]) <= 1.5 * sum(pairs["cpu"])


@pytest.mark.parametrize(
    ("kind", "reentrant"),
    [("mps", False), pytest.param("mps", True, marks=slow), pytest.param("cuda", False, marks=slow)],
)
def test_checkpointing_recomputes_with_the_same_dropout(kind, reentrant):
    def gradient(**options):
        with simulated(kind):
            model = tiny.model("gpt2", resid_pdrop=0.3)
            return runs.first_gradient(runs.sft(COMPLETIONS, model, use_cpu=False, bf16=False, **options))

    recomputed = gradient(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert naive.relative_error(recomputed, gradient(gradient_checkpointing=False)) < 1e-5


@slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_an_update_that_exhausts_the_device_is_made_in_smaller_passes(kind, said):
    rows = [{"input_ids": ids} for ids in np.random.default_rng(0).integers(4, 200, (8, 30)).tolist()]
    options = {"use_cpu": False, "bf16": False, "max_tokens_per_microbatch": 256}
    with simulated(kind) as device:
        trainer = runs.sft(rows, **options)
        device.peak = 0
        expected, needed = runs.first_gradient(trainer), device.peak
    with simulated(kind) as device:
        trainer = runs.sft(rows, **options)
        device.memory, device.cache_releases = int(0.7 * needed), 0
        assert naive.relative_error(runs.first_gradient(trainer), expected) < 1e-5
    assert "goes from 256 to" in said() and device.cache_releases
