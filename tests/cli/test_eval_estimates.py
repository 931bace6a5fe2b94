from itertools import combinations, product

import numpy as np
import pytest

from trunkline.cli import scorer
from trunkline.cli.scorer import Bootstrap, Estimate, pass_at, prompt_means

NAN = np.nan


@pytest.mark.parametrize("k", range(1, 6))
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass(k):
    table = np.array(list(product([0.4, 0.5, NAN], repeat=5)))
    subsets = [list(combinations(row[~np.isnan(row)], k)) for row in table]
    expected = [np.mean([max(subset) >= 0.5 for subset in each]) if each else NAN for each in subsets]
    np.testing.assert_allclose(pass_at(k, table, 0.5), expected)


def test_pass_at_k_is_unbiased_and_does_not_overflow():
    table = np.array(list(product([0.0, 1.0], repeat=6)))
    chances = np.where(table == 1, 0.3, 0.7).prod(1)
    assert chances @ pass_at(3, table, 1) == pytest.approx(1 - 0.7**3)
    assert pass_at(1000, np.eye(1, 4000), 1) == pytest.approx([0.25])


def test_missing_scores_are_left_out_and_each_prompt_counts_once():
    means = prompt_means(np.array([[1, NAN, NAN], [0, 0, 1], [NAN] * 3]))
    np.testing.assert_allclose(means, [1, 1 / 3, NAN])
    assert (Bootstrap()(means).mean, Bootstrap()(means).prompts) == (pytest.approx(2 / 3), 2)
    assert Bootstrap()(means[1:]) == Estimate(1 / 3, None, None, 1)
    assert Bootstrap()(means[2:]) == Estimate(None, None, None, 0)


def test_the_interval_is_that_of_all_possible_resamples(monkeypatch):
    monkeypatch.setattr(scorer, "DRAWS_AT_ONCE", 7000)
    values = np.array([0.0, 0.13, 0.29, 0.71, 0.83, 2.0])
    every = np.array(list(product(values, repeat=6))).mean(1)
    found = Bootstrap(0.9, 100_000)(values)
    for end, share in ((found.low, 0.05), (found.high, 0.95)):  # within three standard errors of that share
        assert np.quantile(every, share - 0.002) - 1e-9 <= end <= np.quantile(every, share + 0.002) + 1e-9


def test_the_interval_is_seeded():
    values = np.random.default_rng(0).normal(size=50)
    assert Bootstrap(seed=1)(values) == Bootstrap(seed=1)(values) != Bootstrap(seed=2)(values)
