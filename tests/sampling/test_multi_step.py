"""Compares multi-step decoding with single steps. A replay of recorded operations simulates a CUDA graph."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import tiny
from tests.sampling.test_samplers import RAGGED, REQUESTS, decode, sample, tokens
from trunkline import TrunklineError
from trunkline.model.heads import guided_scores, ilql_heads
from trunkline.model.probe import build_policy
from trunkline.model.sharding.gathered import shard_frozen
from trunkline.sampling import choose
from trunkline.sampling.decode_attention import index_tables
from trunkline.sampling.graphs import Graphs
from trunkline.sampling.sampler import sequences_of
from trunkline.sampling.tree_sampler import TreeSampler

SHORT = replace(RAGGED, max_new_tokens=24)
aten = torch.ops.aten


class Tape(TorchDispatchMode):
    """Keeps every operation with its very tensors, and refuses those that pass a value to or from the host."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (aten._local_scalar_dense, aten.nonzero, aten.lift_fresh, aten.equal):
            raise RuntimeError(f"{op} is a synchronizing operation")
        if op._schema.is_mutable:
            self.before.append((args[0], args[0].clone()))
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Taped(Graphs):
    def __init__(self):
        self.enabled, self.captures = True, 0

    _on_side_stream = staticmethod(nullcontext)

    def _capture(self, step, pool):
        tape = Tape()
        try:
            with patch("torch.cuda.is_current_stream_capturing", return_value=True), tape:
                step()
        finally:
            for tensor, value in reversed(tape.before):  # a capture computes nothing
                tensor.copy_(value)
        self.captures += 1
        return SimpleNamespace(replay=tape.replay, pool=lambda: None)


@pytest.fixture
def pair(monkeypatch):
    """Makes a plain sampler and a multi-step one. The CPU's own kernels would not show on a tape."""
    monkeypatch.setattr("trunkline.model.head.usable", lambda: False)

    def make(family="llama", rows=99, taped=True, dtype=torch.float32):
        policy = build_policy(tiny.model(family), dtype)
        policy.fast_layers = False
        plain, multi_step = (TreeSampler(policy, decode, rows, 10**6) for _ in range(2))
        multi_step.steps_per_sync, multi_step.graphs = 5, Taped() if taped else multi_step.graphs
        return plain, multi_step

    return make


def assert_same(ours, expected):
    assert tokens(ours) == tokens(expected)
    for one, other in zip(ours, expected, strict=True):
        assert one.finish_reason == other.finish_reason
        assert np.allclose(one.sampler_logprobs, other.sampler_logprobs, atol=1e-4)
        assert np.allclose(one.sampler_entropy, other.sampler_entropy, atol=1e-4)


@pytest.mark.parametrize("family", tiny.TREE)
def test_every_family_draws_the_same_tokens(family, pair):
    plain, multi_step = pair(family, taped=False)
    assert_same(sample(multi_step, SHORT), sample(plain, SHORT))


@pytest.mark.parametrize(
    ("family", "rows", "options"),
    [
        ("llama", 99, {"max_new_tokens": 90}),
        ("gemma2", 7, {"max_new_tokens": 70}),
        ("gpt2", 5, {"temperature": 0, "repetition_penalty": 1.7}),
        ("llama", 99, {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}),
        ("llama", 99, {"top_p": 0.9, "min_p": 0.05, "temperature": 1}),
        ("llama", 99, {"min_new_tokens": 8, "stop_ids": tuple(range(100)), "suppress_ids": tuple(range(150, 200))}),
        ("llama", 7, {"stop_strings": ("a", "e", "T", "1")}),
    ],
    ids=str,
)
def test_a_replayed_step_draws_the_same_tokens(family, rows, options, pair):
    (plain, multi_step), spec = pair(family, rows), replace(SHORT, **options)
    assert_same(sample(multi_step, spec), sample(plain, spec))
    assert multi_step.graphs.enabled and multi_step.graphs.captures


def test_ilqls_hook_is_part_of_the_step(pair):
    plain, multi_step = pair()
    hook = partial(guided_scores, ilql_heads(plain.policy, True), 4.0)
    ours, expected = ([one for g in s.sample(REQUESTS, SHORT, hook=hook) for one in g] for s in (multi_step, plain))
    assert_same(ours, expected)
    assert multi_step.graphs.enabled and tokens(ours) != tokens(sample(plain, SHORT))


@pytest.mark.parametrize("rows", [5, 99])
def test_parked_rows_keep_their_cache_and_their_random_numbers(rows, pair):
    def run_turns(sampler):
        groups = [sequences_of(request) for request in REQUESTS]
        turns, parked = {row: 0 for group in groups for row in group}, []
        spec = replace(SHORT, stop_ids=tuple(range(15)), stop_strings=("a", "e"), min_new_tokens=2)
        with sampler.open(spec, span=90) as stream, stream.running():
            for group in groups:
                for row in group:
                    row.resumable = True
                stream.submit(group)
            while stream.ready:
                parked += stream.step()
                while parked and (len(parked) > 4 or not stream.ready):
                    row = parked.pop(0)
                    turns[row] += 1
                    if turns[row] == 3:
                        stream.release(row)
                    else:
                        row.begin_turn(len(row.tokens), [50, 51], len(row.tokens) + 20)
                        stream.resume(row)
        assert set(turns.values()) == {3}
        return [row.to_sample(0) for row in turns]

    plain, multi_step = pair(rows=rows)
    assert_same(run_turns(multi_step), run_turns(plain))


def test_bf16_keeps_one_precision_in_the_cache(pair):
    plain, multi_step = pair(dtype=torch.bfloat16, taped=False)
    samples = sample(multi_step, SHORT)
    scored = plain.policy.score(samples, SHORT.temperature)
    gaps = np.concatenate([one.sampler_logprobs - s.logprobs for one, s in zip(samples, scored, strict=True)])
    assert np.abs(gaps).mean() < 0.05


def test_a_forward_that_syncs_is_not_recorded(pair, caplog):
    plain, multi_step = pair()
    plain.policy.model.model.norm.register_forward_hook(lambda _, x, output: output + 0 * float(output.sum()))
    assert_same(sample(multi_step, SHORT), sample(plain, SHORT))
    assert caplog.text.count("without CUDA graphs") == 1 and not multi_step.graphs.captures


def test_the_probe_turns_multi_step_decoding_off_if_it_is_wrong(monkeypatch, caplog):
    policy = build_policy(tiny.model())
    assert choose.build_sampler(policy, decode).steps_per_sync == 0
    monkeypatch.setitem(choose.STEPS_PER_SYNC, "cpu", 4)
    assert choose.build_sampler(policy, decode).steps_per_sync == 4
    monkeypatch.setattr(
        "trunkline.sampling.multi_step.index_tables", lambda *a: [0 * table for table in index_tables(*a)]
    )
    assert choose.build_sampler(policy, decode).steps_per_sync == 0
    assert "in multi-step decoding its log-probs differ" in caplog.text


@pytest.mark.parametrize("gather", [True, False])
def test_sharded_weights_must_be_gathered_for_multi_step_decoding(gather, monkeypatch):
    monkeypatch.setitem(choose.STEPS_PER_SYNC, "cpu", 4)
    policy = build_policy(tiny.model())
    expected = sample(TreeSampler(policy, decode, 99, 10**6), SHORT)
    monkeypatch.setattr("trunkline.model.sharding.shards.Shard.gather", lambda shard, _: shard.part.view(shard.shape))
    shard_frozen(policy)
    sampler = choose.build_sampler(policy, decode, gather=gather)
    assert bool(sampler.inner.steps_per_sync) == gather
    assert_same(sample(sampler, SHORT), expected)


def test_nan_in_multi_step_decoding_is_reported(pair):
    _, multi_step = pair(taped=False)
    factors = iter([1.0, 1.0, *[torch.nan] * 9])
    with pytest.raises(TrunklineError, match="NaN logits"):
        multi_step.sample(REQUESTS, SHORT, hook=lambda _, logits: logits * next(factors))
