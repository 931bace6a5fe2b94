"""Decides which rows decode together and where their KV lies. There are no tensors here."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from trunkline.rollout.sampler import Row


@dataclass(frozen=True)
class Lane:
    """Siblings that have drawn the same tokens so far, and so share one forward and one KV slot."""

    prompt_slot: int
    rows: list[Row]

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.rows[0].prompt

    @property
    def tokens(self) -> list[int]:
        return self.rows[0].tokens


class Scheduler:
    """A lane's place in `lanes` is its KV slot, so the live slots are always the first ones."""

    def __init__(self, max_rows: int, max_tokens: int, max_new_tokens: int) -> None:
        self.max_rows, self.max_tokens, self.max_new_tokens = max_rows, max_tokens, max_new_tokens
        self.lanes: list[Lane] = []
        self._waiting: deque[list[Row]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.lanes or self._waiting)

    def submit(self, siblings: Sequence[Row]) -> None:
        """Queues rows of one prompt. They enter together, unless they could never fit at once."""
        room = (self.max_tokens - len(siblings[0].prompt)) // self.max_new_tokens
        size = max(1, min(self.max_rows, room))
        self._waiting.extend(list(siblings[start : start + size]) for start in range(0, len(siblings), size))

    def admit(self) -> list[Lane]:
        """Appends the waiting groups that fit, one lane each, and returns those lanes."""
        before = len(self.lanes)
        while self._waiting and (not self.lanes or self._fits(self._waiting[0])):
            taken = {lane.prompt_slot for lane in self.lanes}
            slot = next(slot for slot in count() if slot not in taken)
            self.lanes.append(Lane(slot, self._waiting.popleft()))
        return self.lanes[before:]

    def advance(self) -> list[tuple[int, int]]:
        """After a draw: drops finished rows and forks lanes. Returns the (from, to) KV copies, to be made at once."""
        children: list[tuple[int, Lane]] = []
        for slot, lane in enumerate(self.lanes):
            by_token: dict[int, list[Row]] = {}
            for row in lane.rows:
                if row.finish_reason is None:
                    by_token.setdefault(row.tokens[-1], []).append(row)
            children += [(slot, Lane(lane.prompt_slot, rows)) for rows in by_token.values()]

        placed: dict[int, Lane] = {}
        moving = []
        for slot, lane in children:
            if slot < len(children) and slot not in placed:
                placed[slot] = lane
            else:
                moving.append((slot, lane))
        free = [slot for slot in range(len(children)) if slot not in placed]
        placed.update((to, lane) for to, (_, lane) in zip(free, moving, strict=True))
        self.lanes = [placed[slot] for slot in range(len(children))]
        return [(slot, to) for to, (slot, _) in zip(free, moving, strict=True)]

    def _fits(self, group: list[Row]) -> bool:
        rows = len(group) + sum(len(lane.rows) for lane in self.lanes)
        prompts = 1 + len({lane.prompt_slot for lane in self.lanes})
        longest = max(len(group[0].prompt), *(len(lane.prompt) for lane in self.lanes))
        return rows <= self.max_rows and prompts * longest + rows * self.max_new_tokens <= self.max_tokens
