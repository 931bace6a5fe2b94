"""Rewards that compare a completion with the `solution` column."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from trunkline.rewards.replies import Reply, spoken_text

F = TypeVar("F", bound=Callable[..., Any])


def checks_rows(check: Callable[[Mapping[str, Any]], str | None]) -> Callable[[F], F]:
    def attach(function: F) -> F:
        vars(function)["check_row"] = check
        return function

    return attach


def check_solution(row: Mapping[str, Any]) -> str | None:
    return "solution is empty" if row.get("solution") in (None, "") else None


@checks_rows(check_solution)
def accuracy(completions: Sequence[Reply], solution: Sequence[Any], **kwargs: Any) -> list[float | None]:
    pairs = zip(completions, solution, strict=True)
    return [None if gold in (None, "") else float(spoken_text(reply) == str(gold)) for reply, gold in pairs]


exact_match = accuracy
