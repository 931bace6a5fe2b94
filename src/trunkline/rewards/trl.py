"""TRL's built-in rewards, with its names and formulas. The factories return partials, which can be pickled."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from trunkline.rewards.answers import verifier
from trunkline.rewards.answers.gold import parts_of
from trunkline.rewards.correctness import check_solution_text, paired
from trunkline.rewards.length import Ids, along_cosine, repeat_penalty, require_penalty, require_positive, token_counts
from trunkline.rewards.replies import Reply, whole_text
from trunkline.rewards.traits import marked, named

LogExtra = Callable[[str, list[Any]], None]
_Reading = tuple[float | None, str, str]  # the score, and how the solution and the answer were read


@marked(check_row=check_solution_text)
def accuracy_reward(
    completions: Sequence[Reply],
    solution: Sequence[Any],
    log_extra: LogExtra | None = None,
    *,
    accuracy_timeout: float = 5.0,
    **kwargs: Any,
) -> list[float | None]:
    """Scores 1 if math-verify finds an answer that equals the solution, and 0 otherwise, as in TRL.

    Only LaTeX that is boxed or announced as the answer is read, thinking included, so a plain `#### 42` scores 0.
    `accuracy` reads more kinds of answer.

    Args:
        completions: The completions, as strings or lists of chat messages.
        solution: The gold answer for each completion.
        log_extra: A function that receives the columns `solution`, `gold_parsed` and `answer_parsed`. A trainer passes
            it.
        accuracy_timeout: The seconds that are allowed for one comparison.

    Returns:
        One score for each completion. It is None if the solution cannot be parsed, and NaN after a timeout.
    """
    readings = [_verify(whole_text(reply), gold, accuracy_timeout) for reply, gold in paired(completions, solution)]
    return _logged(readings, solution, log_extra)


@marked(check_row=check_solution_text)
def reasoning_accuracy_reward(
    completions: Sequence[Reply],
    solution: Sequence[Any],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: LogExtra | None = None,
    *,
    accuracy_timeout: float = 5.0,
    **kwargs: Any,
) -> list[float | None]:
    """Applies `accuracy_reward` to the text after the reasoning. Scores 0 if the reasoning never ends.

    Args:
        completions: The completions, as strings or lists of chat messages.
        solution: The gold answer for each completion.
        reasoning_delimiters: The strings that can end the reasoning, by default `["</think>"]`. The first one in the
            list that occurs is used, and the answer is read after its last occurrence.
        log_extra: A function that receives how each side was parsed, as for `accuracy_reward`.
        accuracy_timeout: The seconds that are allowed for one comparison.
    """
    delimiters = ["</think>"] if reasoning_delimiters is None else reasoning_delimiters

    def read(text: str, gold: Any) -> _Reading:
        if found := next((delimiter for delimiter in delimiters if delimiter in text), None):
            return _verify(text.rpartition(found)[2], gold, accuracy_timeout)
        return 0.0, "[incomplete reasoning]", "[incomplete reasoning]"

    readings = [read(whole_text(reply), gold) for reply, gold in paired(completions, solution)]
    return _logged(readings, solution, log_extra)


def think_format_reward(completions: Sequence[Reply], **kwargs: Any) -> list[float]:
    """Scores 1 if the completion starts with its only `<think>` tag and closes it, and 0 otherwise.

    Unlike `format`, this needs no `<answer>` tags.

    Args:
        completions: The completions, as strings or lists of chat messages.
    """
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in map(whole_text, completions)]


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Callable[..., Any]:
    """Returns a reward function that scales `accuracy_reward` by length, along half a cosine wave.

    As the length grows, a correct answer's score falls and a wrong answer's score rises. The function needs a
    `solution` column. Where `accuracy_reward` gives None or NaN, so does the function.

    Args:
        max_len: The length in tokens at which the curve ends. The score stays level beyond it.
        min_value_wrong: The score of a wrong answer of length 0.
        max_value_wrong: The score of a wrong answer of length `max_len`.
        min_value_correct: The score of a correct answer of length `max_len`.
        max_value_correct: The score of a correct answer of length 0.
    """
    require_positive(max_len=max_len)
    correct, wrong = (max_value_correct, min_value_correct), (min_value_wrong, max_value_wrong)
    return named("cosine_scaled_reward", _cosine_scaled, max_len, correct, wrong)


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Callable[..., Any]:
    """Returns a reward function that scores `max_penalty` times the share of token n-grams that are repeats.

    Args:
        ngram_size: The number of token ids in an n-gram.
        max_penalty: The score that a completely repetitive completion approaches. It must be 0 or less.
    """
    require_positive(ngram_size=ngram_size)
    require_penalty(max_penalty=max_penalty)
    return named("repetition_penalty_reward", _repetition_penalty, ngram_size, max_penalty)


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable[..., Any]:
    """Returns a reward function that penalises completions that come close to the length limit.

    The score is 0 up to `max_completion_len - soft_punish_cache` tokens. It then falls linearly to -1 at
    `max_completion_len`, and stays at -1 beyond it.

    Args:
        max_completion_len: The length in tokens that scores -1.
        soft_punish_cache: How many tokens before `max_completion_len` the penalty starts.
    """
    return named("soft_overlong_punishment_reward", _soft_overlong, max_completion_len, soft_punish_cache)


@marked(check_row=check_solution_text)
def _cosine_scaled(
    _limit: int,
    _correct: tuple[float, float],
    _wrong: tuple[float, float],
    completions: Sequence[Reply],
    solution: Sequence[Any],
    completion_ids: Ids,
    **kwargs: Any,
) -> list[float | None]:
    return along_cosine(accuracy_reward(completions, solution), token_counts(completion_ids), _limit, _correct, _wrong)


def _repetition_penalty(_n: int, _penalty: float, completion_ids: Ids, **kwargs: Any) -> list[float]:
    return [repeat_penalty(ids, _n, _penalty) for ids in completion_ids]


def _soft_overlong(_limit: int, _cache: int, completion_ids: Ids, **kwargs: Any) -> list[float]:
    free = _limit - _cache

    def score(length: int) -> float:
        if length <= free:
            return 0.0
        return (free - length) / _cache if length <= _limit else -1.0

    return [score(length) for length in token_counts(completion_ids)]


def _verify(text: str, gold: Any, seconds: float) -> _Reading:
    if check_solution_text({"solution": gold}):
        return None, "[unparseable]", "[skipped]"
    solution = ", ".join(whole_text(part) if isinstance(part, list) else str(part) for part in parts_of(gold))
    try:
        verdict, expected, given = verifier.ask("trl", solution, text, seconds)
    except verifier.Undecided:
        return math.nan, "[undecided]", "[undecided]"
    return None if verdict is None else float(verdict), expected, given


def _logged(readings: list[_Reading], solution: Sequence[Any], log_extra: LogExtra | None) -> list[float | None]:
    if log_extra:
        log_extra("solution", list(solution))
        log_extra("gold_parsed", [gold for _, gold, _ in readings])
        log_extra("answer_parsed", [answer for _, _, answer in readings])
    return [score for score, _, _ in readings]
