import numpy as np
import pytest
import torch

from trunkline.maths.losses import clipped, clipped_value
from trunkline.methods.ppo import Moments, adapt_kl, gae, whiten


def test_gae_worked_by_hand():
    # The deltas are 0 + .9*.2 - .5 = -.32, then -.1 + .9*.4 - .2 = .06, then 1 - .4 = .6; gamma*lambda is .45.
    assert gae(np.array([0, -0.1, 1]), np.array([0.5, 0.2, 0.4]), 0.9, 0.5) == pytest.approx([-0.1715, 0.33, 0.6])


def test_with_no_discount_every_return_is_the_score():
    values = np.array([0.3, -2.0, 5.0])
    assert gae(np.array([0, 0, 1.0]), values, 1, 1) + values == pytest.approx([1, 1, 1])


def test_whitening_is_over_all_tokens():
    assert np.concatenate(whiten([np.array([1.0]), np.array([3.0, 5.0])])) == pytest.approx([-1, 0, 1])


@pytest.mark.parametrize(("kl", "expected"), [(12, 0.050032), (6.6, 0.050016), (0, 0.049968)])
def test_the_controller(kl, expected):
    assert adapt_kl(0.05, kl, 6, 32, 10000) == pytest.approx(expected)


def test_running_moments_equal_those_of_everything():
    values = np.random.default_rng(0).normal(1e6, 3, 50)
    moments = Moments().including(values[:1]).including(values[:0]).including(values[1:30]).including(values[30:])
    assert (moments.mean, moments.std) == pytest.approx((values.mean(), values.std(ddof=1)))


def test_the_losses_worked_by_hand():
    ratio, advantage = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([2.0, -2, 2, -2])
    assert clipped(ratio, advantage, 0.2).tolist() == pytest.approx([-2.4, 3, -1, 1.6])
    values, old, returns = torch.tensor([0.9, -0.5]), torch.zeros(2), torch.ones(2)
    assert clipped_value(values, old, returns, 0.2).tolist() == pytest.approx([0.32, 1.125])
    assert clipped_value(values, old, returns, None).tolist() == pytest.approx([0.005, 1.125])


def test_tied_scores_have_no_spread_to_divide_by():
    assert Moments().including(np.full(128, -0.1)).including(np.array([sum([-0.1 / 7] * 7)])).std == 0
