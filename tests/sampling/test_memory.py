"""Both samplers recover from the error that any device raises when it is out of memory."""

from dataclasses import replace
from itertools import count

import pytest
import torch

from tests import tiny
from tests.sampling.test_samplers import RAGGED, decode, sample, tokens
from trunkline import TrunklineError
from trunkline.model.probe import build_policy
from trunkline.sampling import draw
from trunkline.sampling.padded import PaddedSampler
from trunkline.sampling.tree_sampler import TreeSampler

SPEC = replace(RAGGED, max_new_tokens=8, stop_ids=tuple(range(30)))
MPS = RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GiB, max allowed: 18.1 GiB).")
SAMPLERS = {
    "built in": lambda policy: TreeSampler(policy, decode, 99, 10**6),
    "padded": lambda policy: PaddedSampler(policy, decode, 99, 10**6),
    "without a cache": lambda policy: PaddedSampler(policy, decode, 99, 10**6, use_cache=False),
}


def fail_in_draws(monkeypatch, failing, error):
    """By then the sequences have used up random numbers."""
    calls, pick = count(), draw.pick

    def picking(*arguments):
        if failing(next(calls)):
            raise error
        return pick(*arguments)

    monkeypatch.setattr(draw, "pick", picking)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_fewer_rows_at_once_draw_the_same_tokens(kind, monkeypatch, caplog):
    sampler = SAMPLERS[kind](build_policy(tiny.model()))
    expected = sample(sampler, SPEC)
    fail_in_draws(monkeypatch, lambda call: call == 4, MPS)
    assert tokens(sample(sampler, SPEC)) == tokens(expected)
    assert sampler.max_rows <= 9 and "Out of memory while sampling" in caplog.text


@pytest.mark.parametrize("kind", ["built in", "padded"])
@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [(MPS, TrunklineError, "one completion"), (RuntimeError("shapes differ"), RuntimeError, "shapes differ")],
)
def test_what_fewer_rows_cannot_help_is_an_error(kind, error, raised, message, monkeypatch):
    sampler = SAMPLERS[kind](build_policy(tiny.model()))
    fail_in_draws(monkeypatch, lambda _: True, error)
    with pytest.raises(raised, match=message):
        sample(sampler, SPEC)


def test_decoding_does_without_a_copy_of_the_weights_that_does_not_fit(monkeypatch, caplog):
    sampler = SAMPLERS["built in"](build_policy(tiny.model(), torch.bfloat16))
    expected = sample(sampler, SPEC)

    def fail(*_, **__):
        raise MPS

    monkeypatch.setattr("trunkline.sampling.modes.fast_forwards", fail)
    assert tokens(sample(sampler, SPEC)) == tokens(expected) and "does not fit" in caplog.text
