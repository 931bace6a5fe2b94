"""Options of the built-in rewards."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar
from urllib.parse import urlsplit

from pydantic import Field

from trunkline.config.idle import READ_BY_A_REWARD, Conditions
from trunkline.config.options import Count, Keywords, Natural, Options, Positive, option

Text = Annotated[str, Field(min_length=1)]


@dataclass(kw_only=True)
class RewardOptions(Options):
    """Built-in rewards"""

    applies_when: ClassVar[Conditions] = READ_BY_A_REWARD

    reward_timeout: Positive | None = option(
        3600.0, "Seconds for one call of any reward, on all its completions. Then the run stops. None waits for ever."
    )
    accuracy_timeout: Positive = option(5.0, "Seconds for one symbolic comparison. A slower one counts as failed.")
    cosine_min_len_value_correct: float = option(1.0, "cosine: the score of a correct answer of no length.")
    cosine_max_len_value_correct: float = option(0.5, "cosine: the score of a correct answer of cosine_max_len.")
    cosine_min_len_value_wrong: float = option(-0.5, "cosine: the score of a wrong answer of no length.")
    cosine_max_len_value_wrong: float = option(0.0, "cosine: the score of a wrong answer of cosine_max_len.")
    cosine_max_len: Count | None = option(None, "cosine: where the curve ends. By default max_completion_length.")
    repetition_n_grams: Count = option(3, "repetition: words in an n-gram.")
    repetition_max_penalty: Annotated[float, Field(le=0)] = option(-1.0, "repetition: the score of endless repeats.")
    soft_max_length: Count | None = option(None, "soft_overlong: where it is -1. By default max_completion_length.")
    soft_cache_length: Count | None = option(None, "soft_overlong: it starts this many tokens before soft_max_length.")
    regex_pattern: Text | None = option(None, "regex: the pattern to find in a completion.")
    json_schema: Keywords = option(None, "json_schema: the JSON Schema that a completion must satisfy.")
    judge_base_url: Text | None = option(None, "judge: an OpenAI-compatible endpoint, as in http://localhost:8000/v1.")
    judge_model: Text | None = option(None, "judge: the model to ask there.")
    judge_prompt: Text | None = option(None, "judge: what to ask, with {completion}, {prompt} and any {column}.")
    judge_max_score: Positive = option(10.0, "judge: the top of its scale. The reward is its score over this.")
    judge_api_key_env: Text | None = option(None, "judge: the name of the environment variable that holds the key.")
    judge_concurrency: Count = option(8, "judge: most requests at once, in each process.")
    judge_timeout: Positive = option(60.0, "judge: seconds for one request, to the end of its reply.")
    judge_retries: Natural = option(3, "judge: further tries after a request that gave no score.")
    judge_request_kwargs: Keywords = option(None, "judge: more fields of the request, such as reasoning_effort.")

    def conflicts(self) -> Iterator[str]:
        """These messages quote no value, since a value that is wrong here may well be a key."""
        yield from super().conflicts()
        if self.judge_api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.judge_api_key_env):
            yield "judge_api_key_env must name an environment variable, in capitals. It is never the key itself."
        if self.judge_base_url and not _is_plain_url(self.judge_base_url):
            yield (
                "judge_base_url must look like https://host/v1, with no user, password or query. "
                "For a key, use judge_api_key_env."
            )
        for name in sorted({"model", "messages", "stream", "n"} & set(self.judge_request_kwargs or ())):
            yield f"judge_request_kwargs cannot hold {name!r}: the judge sets it."


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        located = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return located and "@" not in parts.netloc and not re.search(r"[?#\s]", url)
