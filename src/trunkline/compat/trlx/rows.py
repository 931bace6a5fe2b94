"""Turns trlX's lists of prompts and samples into rows, and calls `reward_fn` and `metric_fn` as trlX does."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trunkline import distributed
from trunkline._util.notices import warn
from trunkline.data.chat.encoder import Encoder
from trunkline.data.layouts.supervised import IGNORED
from trunkline.data.prompts import PromptEncoder
from trunkline.data.render import Renderer
from trunkline.data.rows import Row, with_location
from trunkline.data.survey import Encoded, Outcome
from trunkline.errors import RewardError, TrunklineError, counted, first_line
from trunkline.rewards.calling import to_python
from trunkline.rewards.traits import Function, accepted, cannot_take

SEPARATOR = "<sep>"  # between a seq2seq model's prompt and output


class Prompts:
    """A program's prompts, which are strings or dicts with the key `prompt`.

    The other keys are metadata. They never reach the trainer, so they may hold any object.
    """

    def __init__(self, given: Iterable[Any], name: str, encoder: PromptEncoder) -> None:
        self.name, self._encoder = name, encoder
        self._items = [item if isinstance(item, Mapping) else {"prompt": item} for item in as_list(given, name)]
        for at, item in enumerate(self._items):
            if not isinstance(item.get("prompt"), str):
                raise TrunklineError(f"{name}[{at}] must be a string, or a dict with a string under 'prompt'.")
        self._keys = list(dict.fromkeys(key for item in self._items for key in item if key != "prompt"))
        if taken := [key for key in self._keys if key in ("samples", "prompts", "outputs", "tokenizer")]:
            raise TrunklineError(f"{name} has the key {taken[0]!r}, which reward_fn already gets. Rename it.")

    def __len__(self) -> int:
        return len(self._items)

    def rows(self) -> list[dict[str, Any]]:
        return [{"prompt": item["prompt"], "number": at} for at, item in enumerate(self._items)]

    def metadata(self, numbers: Sequence[int]) -> dict[str, list[Any]]:
        return {key: [self._items[at].get(key) for at in numbers] for key in self._keys}

    def ids(self, at: int) -> tuple[int, ...]:
        return tuple(self._encoded(at).items[0].ids)

    def text(self, at: int) -> str:
        """Returns a prompt as the model saw it, after truncation, but without special tokens."""
        return self._encoder.renderer.text(self.ids(at))

    def check(self) -> None:
        """Encodes every prompt, and warns if some are truncated."""
        if cut := sum(self._encoded(at).outcome is Outcome.CUT for at in range(len(self))):
            warn(f"{cut:,} of {len(self):,} {self.name} are cut to {self._encoder.room[1]}.")

    def _encoded(self, at: int) -> Encoded[Any]:
        where = f"{self.name}[{at}]"
        with with_location(where):
            return self._encoder(Row({"prompt": self._items[at]["prompt"]}, where))


def as_list(given: Any, name: str) -> list[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise TrunklineError(f"{name} must be a list, but is {given!r:.60}.")
    return list(given)


def default_prompt(renderer: Renderer) -> str:
    """Returns the prompt for an output that has none: the BOS token, or else the EOS token."""
    tokenizer = renderer.tokenizer
    return str(tokenizer.bos_token or tokenizer.eos_token or "")


def sample_rows(samples: Iterable[Any], rewards: Iterable[Any] | None, renderer: Renderer) -> list[dict[str, Any]]:
    """Returns a tokenised row for each sample, with its reward if `rewards` is given."""
    rows = []
    for at, sample in enumerate(as_list(samples, "samples")):
        with with_location(f"samples[{at}]"):
            rows.append(_tokenised(_turns(sample, renderer), renderer))
    if rewards is None:
        return rows
    rewards = as_list(rewards, "rewards")
    if len(rewards) != len(rows):
        given = f"{counted(len(rows), 'sample')} and {counted(len(rewards), 'reward')}"
        raise TrunklineError(f"train was given {given}. Give one reward for each sample.")
    return [row | {"reward": _reward(reward, at)} for at, (row, reward) in enumerate(zip(rows, rewards, strict=True))]


def _turns(sample: Any, renderer: Renderer) -> list[str]:
    if isinstance(sample, str):
        return [default_prompt(renderer), sample]
    turns = as_list(sample, "a sample that is not a string")
    if not turns or len(turns) % 2 or not all(isinstance(turn, str) for turn in turns):
        raise TrunklineError("a sample is a string, or an even number of strings that alternate prompt and output")
    if len(turns) > 2 and renderer.decoder_start is not None:
        raise TrunklineError("a seq2seq model takes one prompt and one output")
    return turns


def _tokenised(turns: list[str], renderer: Renderer) -> dict[str, Any]:
    """Returns the ids and labels of alternating prompts and outputs. Only outputs are trained; EOS ends the last."""
    first = renderer.continuation(turns[0], turns[1], eos=len(turns) == 2)
    if first.source_ids is not None:
        return {"input_ids": first.source_ids.tolist(), "labels": first.target_ids}
    ids = first.ids.tolist()
    labels = [token if weight else IGNORED for token, weight in zip(ids, first.weights, strict=True)]
    for at in range(2, len(turns)):
        if at == len(turns) - 1:
            more = renderer.continuation(turns[at - 1] or default_prompt(renderer), turns[at]).target_ids
        else:
            more = Encoder(renderer.tokenizer).after(turns[at - 1], turns[at]).tolist()
        is_output = at % 2 == 1
        ids += more
        labels += more if is_output else [IGNORED] * len(more)
    return {"input_ids": ids, "labels": labels}


def _reward(value: Any, at: int) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise TrunklineError(f"rewards[{at}] must be a finite number, but is {value!r:.60}.")


@dataclass(frozen=True)
class Texts:
    """Decodes sampled ids into the texts that `reward_fn` and `metric_fn` receive."""

    renderer: Renderer
    stop_sequences: Sequence[str]

    def output(self, ids: Sequence[int]) -> str:
        text = self.renderer.plain_reply(ids)
        for stop in self.stop_sequences:
            if stop in text:
                text = text[: text.index(stop)].rstrip()
        return text

    def keywords(self, prompts: Prompts, numbers: Sequence[int], ids: Sequence[Sequence[int]]) -> dict[str, Any]:
        """Returns the keywords of a trlX function, for the prompts at `numbers` and their outputs `ids`."""
        asked = [prompts.text(at) for at in numbers]
        outputs = [self.output(one) for one in ids]
        between = "" if self.renderer.decoder_start is None else SEPARATOR
        samples = [prompt + between + output for prompt, output in zip(asked, outputs, strict=True)]
        return {"samples": samples, "prompts": asked, "outputs": outputs, **prompts.metadata(numbers)}

    def scores(self, reward_fn: Function, keywords: dict[str, Any]) -> list[Any]:
        """Calls `reward_fn`, and returns for each sample a number or a list of per-token numbers."""
        scores = to_python(call(reward_fn, keywords | {"tokenizer": self.renderer.tokenizer}))
        if not isinstance(scores, list | tuple) or len(scores) != len(keywords["samples"]):
            samples = counted(len(keywords["samples"]), "sample")
            raise RewardError(f"reward_fn must return a score for each of {samples}, but returned {scores!r:.80}.")
        return [to_python(score) for score in scores]


class Reward:
    """A trunkline reward function that calls trlX's `reward_fn`, with at most `chunk` samples at a time."""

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


class Rank0Reward:
    """Implements `reward_only_in_main_process`: rank 0 scores for every rank, so only it needs a reward model."""

    __name__ = "reward_fn"

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._ask = distributed.Service(self._serve)
        self._question: Any = None

    def __call__(self, number: list[int], completion_ids: list[list[int]]) -> list[Any]:
        self._question = number, completion_ids
        scores, failure = self._ask(distributed.rank())
        if failure:
            raise RewardError(f"reward_fn failed on rank 0: {failure}")
        return scores

    def _serve(self, asker: int) -> tuple[list[Any], str | None]:
        question: Any = distributed.gather(self._question if asker == distributed.rank() else None)[asker]

        def answer() -> tuple[list[Any], str | None]:
            try:
                return self._reward(*question), None
            except Exception as error:
                return [], first_line(error)

        return distributed.run_on_rank0(answer)


def total(score: Any) -> Any:
    return sum(map(float, score)) if isinstance(score, list | tuple) else score


def call(function: Function, keywords: Mapping[str, Any]) -> Any:
    """Calls `function` with `keywords`. A function without `**kwargs` gets only the keywords that it names."""
    return function(**accepted(function, keywords))


def check_callable(name: str, function: Any, prompts: Prompts, *more: str) -> None:
    """Refuses a function that needs a keyword which it will not get."""
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise TrunklineError(f"{name} must be a plain function, but is {function!r:.60}.")
    if why := cannot_take(function, ["samples", "prompts", "outputs", *more, *prompts.metadata([])]):
        raise TrunklineError(f"{name} cannot be called on {prompts.name}: {why}")


def _folded(score: Any, tokens: int) -> Any:
    """Adds any per-token scores beyond `tokens` to the last token.

    A `reward_fn` that tokenises the text again can find more tokens than were sampled.
    """
    if isinstance(score, list | tuple) and len(score) > tokens:
        return [*score[: tokens - 1], total(score[tokens - 1 :])]
    return score
