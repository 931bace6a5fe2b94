"""Shortening a prompt from the left, without harm to the template's markers."""

from bisect import bisect_left
from collections.abc import Callable

from trunkline.data.render import Chat
from trunkline.errors import TrunklineError


def cut_text(ids: list[int], limit: int, bos: int | None) -> list[int]:
    start = ids[:1] if ids[0] == bos and limit > 1 else []
    return start + ids[len(ids) - limit + len(start) :]


def cut_chat(chat: Chat, limit: int, render: Callable[[Chat], list[int]]) -> list[int]:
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
    for at in range(len(system), len(kept)):
        if fits(kept):
            break

        def without(count: int, at: int = at, kept: Chat = kept) -> Chat:
            return [*kept[:at], {**kept[at], "content": kept[at]["content"][count:]}, *kept[at + 1 :]]

        kept = without(bisect_left(range(len(kept[at]["content"])), True, key=lambda count: fits(without(count))))
    if len(ids := render(kept)) > limit:
        raise TrunklineError(f"the template alone takes {len(ids)} tokens, and the prompt may have {limit}")
    return ids
