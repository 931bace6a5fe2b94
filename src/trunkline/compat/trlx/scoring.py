"""Calls `reward_fn` and `metric_fn` as trlX does."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trunkline import distributed
from trunkline.compat.trlx.rows import Prompts
from trunkline.data.render import Renderer
from trunkline.errors import RewardError, TrunklineError, counted, first_line
from trunkline.rewards.calling import untensored
from trunkline.rewards.traits import Function, accepted, cannot_take
from trunkline.rollout.transcript import plain_text

SEPARATOR = "<sep>"  # between a seq2seq model's prompt and output


@dataclass(frozen=True)
class Texts:
    renderer: Renderer
    stop_sequences: Sequence[str]

    def output(self, ids: Sequence[int]) -> str:
        text = plain_text(ids, self.renderer)
        for stop in self.stop_sequences:
            if stop in text:
                text = text[: text.index(stop)].rstrip()
        return text

    def keywords(self, prompts: Prompts, numbers: Sequence[int], ids: Sequence[Sequence[int]]) -> dict[str, Any]:
        """For the outputs `ids` of the prompts with those `numbers`."""
        asked, outputs = [prompts.text(at) for at in numbers], [self.output(one) for one in ids]
        between = "" if self.renderer.decoder_start is None else SEPARATOR
        samples = [prompt + between + output for prompt, output in zip(asked, outputs, strict=True)]
        return {"samples": samples, "prompts": asked, "outputs": outputs, **prompts.metadata(numbers)}

    def scores(self, reward_fn: Function, keywords: dict[str, Any]) -> list[Any]:
        """For each sample a number, or a list of them."""
        scores = untensored(call(reward_fn, keywords | {"tokenizer": self.renderer.tokenizer}))
        if not isinstance(scores, list | tuple) or len(scores) != len(keywords["samples"]):
            samples = counted(len(keywords["samples"]), "sample")
            raise RewardError(f"reward_fn must return a score for each of {samples}, and returned {scores!r:.80}.")
        return [untensored(score) for score in scores]


class Reward:
    """`reward_fn` as a reward function of trunkline's. It sees at most `chunk` samples at a time."""

    __name__ = "reward_fn"

    def __init__(self, reward_fn: Function, prompts: Prompts, texts: Texts, chunk: int, *, per_token: bool) -> None:
        self._function, self._prompts, self._texts = reward_fn, prompts, texts
        self._chunk, self._per_token = chunk, per_token

    def __call__(self, number: list[int], completion_ids: list[list[int]]) -> list[Any]:
        scores = []
        for start in range(0, len(number), self._chunk):
            part = slice(start, start + self._chunk)
            keywords = self._texts.keywords(self._prompts, number[part], completion_ids[part])
            scores += self._texts.scores(self._function, keywords)
        if not self._per_token or all(len(score) == 1 for score in scores if isinstance(score, list | tuple)):
            return [total(score) for score in scores]
        return [_folded(score, len(ids)) for score, ids in zip(scores, completion_ids, strict=True)]


class FirstRankReward:
    """`reward_only_in_main_process`: the first rank scores for whichever asks, and the others need no reward model."""

    __name__ = "reward_fn"

    def __init__(self, reward: Reward) -> None:
        self._reward, self._ask = reward, distributed.Service(self._serve)
        self._question: Any = None

    def __call__(self, number: list[int], completion_ids: list[list[int]]) -> list[Any]:
        self._question = number, completion_ids
        scores, failure = self._ask(distributed.rank())
        if failure:
            raise RewardError(f"reward_fn failed on the first rank: {failure}")
        return scores

    def _serve(self, asker: int) -> tuple[list[Any], str | None]:
        question: Any = distributed.gather(self._question if asker == distributed.rank() else None)[asker]

        def answer() -> tuple[list[Any], str | None]:
            try:
                return self._reward(*question), None
            except Exception as error:
                return [], first_line(error)

        return distributed.on_first(answer)


def total(score: Any) -> Any:
    return sum(map(float, score)) if isinstance(score, list | tuple) else score


def call(function: Function, keywords: Mapping[str, Any]) -> Any:
    """A function without `**kwargs` gets only the keywords that it names."""
    return function(**accepted(function, keywords))


def check_callable(name: str, function: Any, prompts: Prompts, *more: str) -> None:
    """Refuses a function that needs a keyword which it will not get."""
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise TrunklineError(f"{name} must be a plain function, and is {function!r:.60}.")
    if why := cannot_take(function, ["samples", "prompts", "outputs", *more, *prompts.metadata([])]):
        raise TrunklineError(f"{name} cannot be called on {prompts.name}: {why}")


def _folded(score: Any, tokens: int) -> Any:
    """Text that is tokenised again can come out longer than it was sampled. The surplus goes to the last token."""
    if isinstance(score, list | tuple) and len(score) > tokens:
        return [*score[: tokens - 1], total(score[tokens - 1 :])]
    return score
