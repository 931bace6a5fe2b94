import numpy as np
import pytest

from trunkline.maths.advantages import group_advantages, leave_one_out, reinforce_plus_plus


@pytest.mark.parametrize(
    ("scale", "divisors"), [("none", [1, 1]), ("group", [2**0.5, 8**0.5]), ("batch", [(14 / 3) ** 0.5] * 2)]
)
def test_values_worked_by_hand(scale, divisors):
    expected = np.array([[-1, 1], [-2, 2]]) / (np.array(divisors)[:, None] + (scale != "none") * 1e-4)
    assert group_advantages(np.array([[1.0, 3.0], [2.0, 6.0]]), scale) == pytest.approx(expected)


def test_a_missing_score_leaves_the_baseline():
    rewards = np.array([[-1, -3, np.nan], [np.nan, 4, np.nan], [np.nan] * 3])
    assert group_advantages(rewards, "none").tolist() == [[1, -1, 0], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_ties_are_exactly_zero(scale):
    rewards = np.array([[0.1] * 3, [1e9 + 0.7] * 3, [0.1 + 0.2, 0.3, 0.3], [0.0] * 3])
    assert not group_advantages(rewards, scale).any()


def test_the_other_baselines_worked_by_hand():
    rewards = np.array([[1.0, 2.0, 6.0], [4.0, np.nan, 0.0]])
    assert leave_one_out(rewards, "none") == pytest.approx(np.array([[-3, -1.5, 4.5], [4, 0, -4]]))
    centred = np.array([[-2, -1, 3], [2, 0, -2]])
    assert reinforce_plus_plus(rewards, "batch") == pytest.approx(centred / (5.5**0.5 + 1e-4))
