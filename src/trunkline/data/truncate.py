"""Shortening a sample, and a prompt without harm to the template's markers."""

from bisect import bisect_left
from collections.abc import Callable, Sequence, Sized
from dataclasses import replace
from typing import TypeVar

import numpy as np

from trunkline.data.chat.branch import Branch, Uncut
from trunkline.data.chat.tokens import Ids
from trunkline.data.render import Chat
from trunkline.errors import TrunklineError
from trunkline.types import Ints, Sample

T = TypeVar("T", bound=Sized)


def source_of(sample: Uncut) -> Ints | None:
    return None if isinstance(sample, Branch) else sample.source_ids


def length_of(sample: Uncut, start: int = 0) -> int:
    """Counts the tokens from `start` on. In an encoder-decoder's sample, `start` is a place in the source."""
    if isinstance(sample, Branch):
        return len(sample) - start
    if sample.source_ids is None:
        return len(sample.ids) - start
    return max(len(sample.source_ids) - start, len(sample.ids) - 1)


def first_target(sample: Uncut) -> int:
    """Returns the position of the first target, or 0 if there is none."""
    return sample.first_target if isinstance(sample, Branch) else int((sample.weights != 0).argmax())


def cut_samples(samples: Sequence[Uncut], limit: int | None, keep_end: bool = False, start: int = 0) -> list[Sample]:
    """Cuts each sample to `limit` tokens from `start` on, or to its last ones, and drops any with no target."""
    if limit and not keep_end:
        samples = [sample for sample in samples if first_target(sample) < start + limit]
    cut = (_cut(sample, limit or length_of(sample), keep_end, start) for sample in samples)
    return [sample for sample in cut if len(sample.targets)]


def _cut(sample: Uncut, limit: int, keep_end: bool, start: int) -> Sample:
    source = source_of(sample)
    if source is None:
        return part_of(sample, slice(-limit, None) if keep_end else slice(start, start + limit))
    # A decoder cannot start in the middle, and an encoder expects its closing token.
    source = source[start:]
    if len(source) > limit:
        source = source[-limit:] if keep_end else np.append(source[: limit - 1], source[-1])
    return replace(part_of(sample, slice(limit + 1)), source_ids=source.copy())


def pieces_of(sample: Uncut, limit: int) -> list[Sample]:
    """Returns the pieces that hold a target. Each begins with the last token of the one before, to predict from."""
    step = limit - 1
    rest = part_of(sample, slice((first_target(sample) - 1) // step * step, None))
    pieces = (part_of(rest, slice(start, start + limit)) for start in range(0, len(rest.ids) - 1, step))
    return [piece for piece in pieces if len(piece.targets)]


def part_of(sample: Uncut, span: slice) -> Sample:
    """Returns a copy, since a view would keep all of a long row in memory."""
    if isinstance(sample, Branch):
        return sample.part(span)
    weights = sample.weights[span].copy()
    weights[0] = 0
    labels = None if sample.labels is None else sample.labels[span].copy()
    return replace(sample, ids=sample.ids[span].copy(), weights=weights, labels=labels)


def cut_text(ids: Ids, limit: int, bos: int | None) -> Ids:
    kept = int(ids[0] == bos and limit > 1)
    return np.concatenate([ids[:kept], ids[len(ids) - limit + kept :]])


def cut_chat(chat: Chat, limit: int, render: Callable[[Chat], T]) -> T:
    """Gives up the oldest exchanges first, then the start of the remaining turns' text, and the system's last."""
    system = [message for message in chat[:1] if message["role"] in ("system", "developer")]
    turns = chat[len(system) :]
    starts = [0, *(at for at, message in enumerate(turns) if at and message["role"] == "user")]

    def fits(messages: Chat) -> bool:
        return len(render(messages)) <= limit

    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(system + turns[start:]))
    kept = system + turns[starts[first] :]
    if system and not fits([*system, *({**message, "content": ""} for message in kept[1:])]):
        kept, system = kept[1:], []  # the question matters more than an instruction that cannot fit whole

    def emptied(end: int) -> Chat:
        return [*system, *({**message, "content": ""} for message in kept[len(system) : end]), *kept[end:]]

    end = bisect_left(range(len(kept)), True, lo=len(system), key=lambda end: fits(emptied(end)))
    if end > len(system):
        kept = _trimmed(emptied(end - 1), end - 1, fits)
    if len(ids := render(kept)) > limit:
        raise TrunklineError(f"the template alone takes {len(ids)} tokens, and the prompt may have {limit}")
    return ids


def _trimmed(chat: Chat, at: int, fits: Callable[[Chat], bool]) -> Chat:
    """Without the shortest start of message `at` that makes it fit, or without all of that message's text."""
    content = chat[at]["content"]

    def without(count: int) -> Chat:
        return [*chat[:at], {**chat[at], "content": content[count:]}, *chat[at + 1 :]]

    return without(bisect_left(range(len(content)), True, key=lambda count: fits(without(count))))
