"""Turns one row that has a reward into samples for offline RL."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trunkline.data import supervised
from trunkline.data.layouts.columns import TOKENS
from trunkline.data.layouts.values import number
from trunkline.data.render import Renderer
from trunkline.data.rows import Row
from trunkline.data.sources.record import BadRow
from trunkline.data.survey import Encoded
from trunkline.errors import TrunklineError
from trunkline.types import Sample

TRAINED = ("messages", "prompt", "completion", "text", "tools", "chat_template_kwargs", *TOKENS, "reward")


@dataclass(frozen=True)
class Rewarded:
    """One episode. Its actions are the targets of `samples`, in order, and the last action earns the reward."""

    samples: supervised.Example
    reward: float


def encode(row: Row, renderer: Renderer, recipe: supervised.Recipe) -> Encoded[Rewarded]:
    values, reward = row.values, _reward(row.values)
    if "text" in values:  # the whole text is output, so it follows an empty prompt
        values = {"prompt": "", "completion": values["text"].removeprefix(renderer.tokenizer.bos_token or "")}
    chat = isinstance(values.get("messages", values.get("prompt")), list)
    encoded = supervised.encode(Row(values, row.where), renderer, replace(recipe, assistant_only=chat))
    if any(sample.labels is not None for samples in encoded.items for sample in samples):
        raise TrunklineError("an action is the token that comes next, so each of labels must be its input id or -100")
    items = [[_as_sampled(one, renderer.stop_ids) if chat else one for one in samples] for samples in encoded.items]
    return Encoded([Rewarded(samples, reward) for samples in items], encoded.length, encoded.outcome)


def _as_sampled(sample: Sample, stop_ids: Sequence[int]) -> Sample:
    """Masks what the template writes after a turn's stop token, such as a newline, since that is never sampled."""
    weights, targets = sample.weights.copy(), sample.targets
    for turn in np.split(targets, np.flatnonzero(np.diff(targets) > 1) + 1):
        if len(stops := np.flatnonzero(np.isin(sample.ids[turn], stop_ids))):
            weights[turn[stops[-1] + 1 :]] = 0
    return replace(sample, weights=weights)


def _reward(values: dict[str, Any]) -> float:
    if values.get("reward") is None:
        raise TrunklineError("the row has no 'reward'. Fill it in, or name its column with --columns yours=reward")
    try:
        return number(values["reward"], "'reward'")
    except BadRow as error:
        raise TrunklineError(str(error)) from error
