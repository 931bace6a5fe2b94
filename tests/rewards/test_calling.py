import asyncio
import math

import numpy as np
import pytest
import torch

from trunkline import RewardError, TrunklineError
from trunkline.rewards.calling import Completion, Rewards

COMPLETIONS = [Completion("p", text, [5], {"gold": text.upper()}, f"data, row {at}") for at, text in enumerate("abc")]


def giving(values):
    return lambda **_: values


def test_none_adds_nothing_and_a_failure_leaves_no_total():
    judged = Rewards([giving([1, None, None]), giving([2.0, 3.0, None])], [1, 10])(COMPLETIONS)
    assert np.array_equal(judged.totals, [21, 30, np.nan], equal_nan=True)
    judged = Rewards([giving([1, math.nan, math.inf]), giving([1, 1, 1])])(COMPLETIONS)
    assert np.array_equal(judged.totals, [2, np.nan, np.nan], equal_nan=True)
    assert (judged.metrics["rewards/<lambda>/failed"], judged.metrics["rewards/unscored"]) == (2, 2)


@pytest.mark.parametrize("values", [torch.tensor([1, 0, 1]), np.array([1.0, 0, 1]), (True, False, torch.tensor(1.0))])
def test_arrays_and_booleans_are_scores(values):
    assert Rewards(giving(values))(COMPLETIONS).totals.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2], "2 scores for the 3 completions of data, row 0"),
        (0.5, "must return a list"),
        ([1, "2", 3], "data, row 1"),
    ],
)
def test_anything_else_is_an_error(values, message):
    with pytest.raises(RewardError, match=message):
        Rewards(giving(values))(COMPLETIONS)


def test_an_exception_names_the_function_and_the_row():
    def lookup(gold, **_):
        return [{"A": 1, "C": 2}[key] for key in gold]

    async def remote(gold, **_):
        return lookup(gold)

    for function in (lookup, remote):
        with pytest.raises(RewardError, match=f"'{function.__name__}' raised KeyError.* on data, row 1"):
            Rewards(function)(COMPLETIONS)


def test_coroutines_run_together():
    meeting = asyncio.Barrier(2)

    async def meet(completions, **_):
        await asyncio.wait_for(meeting.wait(), 30)
        return [1] * len(completions)

    assert Rewards([meet, meet])(COMPLETIONS).totals.tolist() == [2, 2, 2]


def test_log_metric_and_log_extra():
    def noting(completions, log_metric, log_extra):
        log_metric("seen", len(completions))
        log_extra("double", [text * 2 for text in completions])
        return [0, 0, 0]

    judged = Rewards(noting)(COMPLETIONS)
    assert (judged.metrics["seen"], judged.extras) == (3, {"double": ["aa", "bb", "cc"]})


def test_faults_that_show_before_any_call():
    with pytest.raises(TrunklineError, match="solution.*It is offered.*gold"):
        Rewards(lambda completions, solution, **_: []).check_signatures(["gold"])
    with pytest.raises(TrunklineError, match="reward_weights has 2 entries for 1"):
        Rewards(giving([]), [1, 2])
