"""Rewards that compare a completion with the `solution` column."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trunkline.errors import TrunklineError
from trunkline.rewards.answers.comparing import is_correct
from trunkline.rewards.answers.gold import Unreadable, gold_texts, read_gold
from trunkline.rewards.answers.verifier import Undecided
from trunkline.rewards.replies import Reply, tagged_answers, text_after_thinking
from trunkline.rewards.traits import marked


def check_solution(row: Mapping[str, Any]) -> str | None:
    """Returns why `accuracy` cannot read the row's solution, or None if it can."""
    try:
        read_gold(gold_texts(row.get("solution")))
    except Unreadable as reason:
        return f"solution {reason}"
    return None


def check_solution_text(row: Mapping[str, Any]) -> str | None:
    """Returns why the row's solution is empty or has the wrong type, or None if it is usable as text."""
    try:
        gold_texts(row.get("solution"))
    except Unreadable as reason:
        return f"solution {reason}"
    return None


@marked(check_row=check_solution)
def accuracy(
    completions: Sequence[Reply],
    solution: Sequence[Any],
    *,
    accuracy_timeout: float = 5.0,
    log_metric: Callable[[str, float], None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    r"""Scores 1 if the completion's final answer means the same as the solution, and 0 otherwise.

    Thinking is ignored. The final answer is taken from the first of these that the text has: an `<answer>` block, the
    last `\boxed{}`, a `####` line, a JSON "answer" field, "the answer is", or the closing sentence. Numbers are
    compared exactly, words without regard to case, and expressions with sympy. A completion that offers several
    answers, such as "41 or 42", scores 0. docs/rewards.md gives the full rules.

    Args:
        completions: The completions, as strings or lists of chat messages.
        solution: The gold answer for each completion: a number, an expression, a few words or a worked solution. A list
            holds the parts of one answer, which must all be given, in any order.
        accuracy_timeout: The seconds of symbolic work that are allowed for one completion.
        log_metric: A function that receives the number of timeouts, as `rewards/accuracy/timeouts`. A trainer passes
            it.

    Returns:
        One score for each completion. It is None if the solution cannot be read, and NaN after a timeout.
    """

    def score(completion: Reply, gold: Any) -> float | None:
        try:
            return float(is_correct(text_after_thinking(completion), read_gold(gold_texts(gold)), accuracy_timeout))
        except Unreadable:
            return None
        except Undecided:
            return math.nan

    scores = [score(*pair) for pair in paired(completions, solution)]
    if log_metric:
        log_metric("rewards/accuracy/timeouts", sum(value is not None and math.isnan(value) for value in scores))
    return scores


@marked(check_row=check_solution_text)
def exact_match(completions: Sequence[Reply], solution: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """Scores 1 if the text after the thinking is exactly the solution, and 0 otherwise.

    If the completion or the solution has an `<answer>` block, only the block's content is compared. Case matters, but
    leading and trailing whitespace does not. The score is None if the solution is empty or has the wrong type.

    Args:
        completions: The completions, as strings or lists of chat messages.
        solution: The expected text for each completion. The members of a list are joined with ", ".
    """

    def answers(text: str) -> set[str]:
        return set(tagged_answers(text) or [text])

    def score(completion: Reply, gold: Any) -> float | None:
        try:
            return float(answers(text_after_thinking(completion)) == answers(", ".join(gold_texts(gold))))
        except Unreadable:
            return None

    return [score(*pair) for pair in paired(completions, solution)]


def paired(completions: Sequence[Reply], solution: Sequence[Any]) -> list[tuple[Reply, Any]]:
    if isinstance(completions, str) or isinstance(solution, str) or len(completions) != len(solution):
        raise TrunklineError(
            "completions and solution must be lists of the same length, with one entry for each completion."
        )
    return list(zip(completions, solution, strict=True))
