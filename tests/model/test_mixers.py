"""Hybrids and the other recent families on the tree, beside the stock model, and the probes that guard them."""

import copy
import sys

import numpy as np
import pytest
import torch
from peft import LoraConfig

import trunkline
from tests import naive, runs, tiny
from tests.methods.test_grpo import naive_gradient, rows_of
from tests.model.test_policy import check_gradient, forest
from trunkline.model.gradient_probe import check_gradients
from trunkline.model.loading import ModelSource
from trunkline.model.mixers import state_bytes
from trunkline.model.probe import build_policy
from trunkline.sampling.tree_sampler import TreeSampler
from trunkline.tree.recurrent import StateCache
from trunkline.types import Sample

FAMILIES = [*tiny.RECENT, "lfm2-hybrid", "gemma4"]
HANDED_DOWN = ["qwen3.5", "qwen3.5-moe", "granite-hybrid", "nemotron-h", "falcon-h1", "lfm2-hybrid"]
STEM = "Answer in the way of these examples. One and one is two. Two and two is four. "
ROWS = [{"prompt": STEM + question} for question in ("Three and three is", "Now tell me what ten and ten is")]
LORA = {"r": 2, "init_lora_weights": False, "target_modules": r".*\.(q_proj|q_b_proj|in_proj|in_proj_qkv)"}


def settings():
    for family in FAMILIES:
        yield family, False, False
        yield pytest.param(family, True, False, marks=pytest.mark.slow)
        yield pytest.param(family, True, True, marks=pytest.mark.slow)
        yield pytest.param(family, False, True, marks=pytest.mark.slow)


@pytest.mark.parametrize(("family", "checkpointing", "lora"), list(settings()))
def test_a_grpo_step_shares_its_stem_and_has_the_stock_gradient(family, checkpointing, lora, said):
    model = tiny.model(family)
    model.config.router_aux_loss_coef = 0.0
    options = {
        "max_steps": 1,
        "gradient_checkpointing": checkpointing,
        "peft_config": (lora and LoraConfig(**LORA)) or None,
    }
    trainer, embedded = runs.grpo(model, recorder := runs.Recorder(), ROWS, **options), []
    stock = copy.deepcopy(trainer.model).eval()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: embedded.append(ids[0].numel()))
    ours, rows = runs.first_gradient(trainer), rows_of(recorder.calls[0])
    distinct = {tuple(one.ids[:end].tolist()) for one, _ in rows for end in range(1, len(one.ids))}
    assert sum(embedded) <= 2.1 * len(distinct) < 0.5 * sum(len(one.ids) for one, _ in rows)
    assert naive.relative_error(ours, naive_gradient(stock, rows)) < 1e-4
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4
    assert (trainer.engine.policy.layout_name == "tree, state handed down") == (family in HANDED_DOWN)
    assert said().count("because") == (family == "jamba")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_row_does_not_move_when_its_neighbours_change(family):
    policy, ids = build_policy(tiny.model(family)), np.random.default_rng(0).integers(4, 200, (5, 40))
    ids[:, 0] = 50, 10, 90, 11, 91  # so that the row has a neighbour on each side
    rows = [Sample.of(row[:1], row[1:]) for row in ids]
    assert len(policy.batches(rows[:3])) == 1
    first, second = (policy.score([rows[0], *others])[0].logprobs for others in (rows[1:3], rows[3:]))
    assert np.abs(first - second).max() < 1e-5


@pytest.mark.parametrize("family", ["qwen3.5", "granite-hybrid", "jamba", "llama4", "gpt-oss"])
def test_long_rows_have_the_stock_gradient(family):
    assert check_gradient(tiny.model(family), forest(150 if family != "jamba" else 40)).fallback is None


def test_the_mixers_compute_a_shared_prefix_once():
    model, computed = tiny.model("qwen3.5"), []
    policy = build_policy(model)
    model.model.layers[0].linear_attn.in_proj_z.register_forward_hook(lambda _, x, y: computed.append(y.shape[:2]))
    policy.score([Sample.of([5] * 200, [token] * 21) for token in range(10, 18)])
    assert computed == [(1, 200), (8, 20)]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["granite-hybrid", "qwen3.5"])
def test_single_tokens_between_forks_and_after_them_keep_their_gradient_under_checkpointing(family, reentrant):
    stem = list(range(10, 50))
    rows = [[*stem, 5, 9], [*stem, 6, 7, 9], [*stem, 6, 8, 9], [*stem, 6, 8, 4, 4]]
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    model = tiny.model(family)
    model.config.router_aux_loss_coef = 0.0
    trainer = runs.sft([{"input_ids": row} for row in rows], model, **options)
    expected = naive.supervised_gradient(tiny.model(family), [(row, row) for row in rows])
    assert naive.relative_error(runs.first_gradient(trainer), expected) < 1e-5
    assert trainer.engine.policy.layout_name == "tree, state handed down"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["DPO", "KTO", "Reward", "PPO"])
def test_other_methods_have_the_gradient_of_padded_batches(method):
    def gradient(padded):
        for name in ("model", "value"):
            tiny.model("qwen3.5").save_pretrained(name)
            tiny.tokenizer().save_pretrained(name)
        if method == "PPO":
            args = trunkline.PPOConfig("out", max_steps=1, max_completion_length=6, use_cpu=True, save_strategy="no")
            trainer = trunkline.PPOTrainer("model", runs.spread_reward, args, ROWS * 8, value_model="value")
        else:
            pairs = [pair | {"prompt": STEM + pair["prompt"]} for pair in runs.PAIRS]
            trainer = runs.preference(method, pairs, "model", max_steps=1)
        assert trainer.engine.policy.layout_name == "tree, state handed down"
        trainer.engine.policy.fallback = "the test says so" if padded else None
        return runs.first_gradient(trainer)

    assert naive.relative_error(gradient(False), gradient(True)) < 1e-4


@pytest.mark.parametrize("family", [*HANDED_DOWN, "jamba", "mamba"])
def test_the_estimate_of_a_state_is_its_size(family):
    mixer, cache = build_policy(tiny.model(family)).mixers.modules[0], StateCache()
    mixer(torch.zeros(1, 5, 32), cache=cache)
    assert state_bytes(mixer) == sum(tensor.nbytes for tensor in cache.state.values())


def test_a_state_that_is_ignored_is_found_although_it_counts_for_little():
    model = tiny.model("jamba", initializer_range=1e-3)
    assert "cannot continue from a state" in build_policy(model).mixers.unfolded


class Doubled(torch.autograd.Function):
    """Changes no value, and doubles the gradient."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def sft_against_stock(model, **options):
    stem = list(range(10, 50))
    rows, stock = [[*stem, 5, 9, 3], [*stem, 6, 7, 9]], copy.deepcopy(model)
    trainer = runs.sft([{"input_ids": row} for row in rows], model, **options)
    expected = naive.supervised_gradient(stock, [(row, row) for row in rows])
    assert naive.relative_error(runs.first_gradient(trainer), expected) < 1e-4
    return trainer


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_gradient_that_is_wrong_only_under_checkpointing_unfolds_the_mixers(checkpointing, monkeypatch, said):
    model, read = tiny.model("qwen3.5"), StateCache.get_recurrent_state
    block = model.model.layers[0]

    def faulty(self, *args, **kwargs):
        state = read(self, *args, **kwargs)
        return Doubled.apply(state) if state is not None and block.training and block.gradient_checkpointing else state

    monkeypatch.setattr(StateCache, "get_recurrent_state", faulty)
    policy = sft_against_stock(model, gradient_checkpointing=checkpointing).engine.policy
    assert policy.layout_name == ("tree, mixers unfolded" if checkpointing else "tree, state handed down")
    assert said().count("gradient differs") == checkpointing and policy.mixers.can_continue


def test_a_wrong_gradient_pads_training_and_leaves_sampling_on_the_tree(said):
    def spoil(module, _, output):
        return output if module.config._attn_implementation == "sdpa" else Doubled.apply(output)

    model = tiny.model()
    model.model.layers[1].mlp.register_forward_hook(spoil)
    trainer = sft_against_stock(model)
    assert said().count("padded batches and not on the prefix tree, because its gradient differs") == 1
    assert isinstance(trainer.engine.sampler, TreeSampler)


@pytest.mark.parametrize("part", ["chunks", "scale"])
def test_the_probe_reaches_limits_that_its_rows_are_too_short_for(part, monkeypatch):
    model = tiny.model("llama4", attention_chunk_size=8192, floor_scale=8192)
    assert build_policy(model).fallback is None
    assert (model.config.attention_chunk_size, model.model.layers[1].self_attn.floor_scale) == (8192, 8192)
    if part == "chunks":
        monkeypatch.setattr("trunkline.tree.attention.Window.start", lambda self, positions: positions - self.size)
    else:
        monkeypatch.setattr("trunkline.tree.hook.PositionOffsets.get_seq_length", lambda *_: 0)
    assert "differ from the stock forward" in build_policy(model).fallback


@pytest.mark.parametrize("lora", [False, True])
def test_mambas_kernel_for_a_whole_layer_is_offered_the_rows_that_share_nothing(lora, monkeypatch):
    """Without the package that function returns None, and the layer goes on. It would skip an adapter."""
    model, offered = tiny.model("falcon-h1"), []
    arguments = {"peft_config": LoraConfig(**LORA)} if lora else {}
    trainer = runs.sft([{"input_ids": [token] * 9} for token in (5, 6)], model, arguments=arguments)
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "mamba2_split_conv1d_scan_combined", lambda x, *_, **__: offered.append(x.shape[:2]))
    trainer.train()
    assert offered == ([] if lora else [(2, 8)] * 2)


def test_a_state_that_stops_the_gradient_is_found_although_it_counts_for_little(monkeypatch):
    write = StateCache.update_recurrent_state
    monkeypatch.setattr(StateCache, "update_recurrent_state", lambda self, x, *rest: write(self, x.detach(), *rest))
    policy = sft_against_stock(tiny.model("qwen3.5", initializer_range=1e-3)).engine.policy
    assert "no gradient through their state" in policy.mixers.unfolded and policy.mixers.can_continue


def test_the_probes_leave_the_weights_their_gradients_and_their_hooks_alone():
    model, calls = tiny.model("qwen3.5", intermediate_size=2100).bfloat16(), []
    model(torch.tensor([[5, 6, 7]])).logits.sum().backward()
    model.model.layers[0].input_layernorm.requires_grad_(False)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.register_post_accumulate_grad_hook(calls.append)
    before = [(weight, weight.requires_grad, weight.grad) for weight in model.parameters()]
    check_gradients(policy := build_policy(model))
    for weight, (same, trained, gradient) in zip(model.parameters(), before, strict=True):
        assert weight is same and weight.requires_grad == trained and weight.grad is gradient
    assert not calls and policy.layout_name == "tree, state handed down"


@pytest.mark.parametrize("loaded_inside", [False, True])
def test_an_engine_that_is_built_in_inference_mode_stays_on_the_tree(loaded_inside):
    with torch.inference_mode(loaded_inside):
        model = tiny.model("qwen3.5")
    with torch.inference_mode():
        engine = trunkline.Engine(model, processing_class=tiny.tokenizer(), use_cpu=True)
    assert engine.policy.layout_name == "tree, state handed down"


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron-h"])
def test_an_adapter_starts_the_same_if_the_weights_load_for_sharding(family):
    """These families draw random numbers as they load."""
    tiny.model(family).save_pretrained("model")

    def adapter(to_shard):
        torch.manual_seed(0)
        model = ModelSource("model").load(
            torch.device("cpu"), LoraConfig(**LORA | {"init_lora_weights": True}), to_shard=to_shard
        )
        return [weight for name, weight in model.named_parameters() if "lora_A" in name]

    torch.testing.assert_close(adapter(True), adapter(False))
