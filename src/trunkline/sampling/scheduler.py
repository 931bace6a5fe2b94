"""Decides which rows decode together and where their KV lies. There are no tensors here."""

from collections import abc, deque
from dataclasses import dataclass
from itertools import count

from trunkline.sampling.sampler import Sequence
from trunkline.types import shared_prefix


@dataclass(frozen=True)
class Branch:
    """Siblings that have drawn the same tokens so far, and so share one forward and one KV slot."""

    prompt_slot: int
    rows: list[Sequence]
    cached: int = 0  # for a branch that resumes, how many of its tokens already have KV

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.rows[0].prompt

    @property
    def tokens(self) -> list[int]:
        return self.rows[0].tokens


@dataclass(eq=False)
class _Parked:
    """The KV that rows left when their turn ended. Siblings with the same tokens share it."""

    slot: int
    prompt_slot: int
    tokens: list[int]


Moves = list[tuple[int, int]]  # (from, to) copies between KV slots, to be made at once


def sibling_ranks(branches: abc.Sequence[Branch]) -> list[int]:
    """Each branch's number among those of its prompt."""
    counters = {branch.prompt_slot: count() for branch in branches}
    return [next(counters[branch.prompt_slot]) for branch in branches]


class Scheduler:
    """A place in `branches` is a KV slot, so the live slots are always the first ones. Parked KV lies behind."""

    def __init__(self, max_rows: int, max_tokens: int, span: int) -> None:
        self.max_rows, self.max_tokens = max_rows, max_tokens
        self.span = span  # tokens after the prompt that each row is given room for
        self.branches: list[Branch] = []
        self._waiting: deque[list[Sequence]] = deque()
        self._parked: dict[Sequence, _Parked] = {}
        self._returning: deque[Sequence] = deque()  # parked rows whose next turn is set up
        self._restores: Moves = []

    @property
    def busy(self) -> bool:
        """Whether any row can decode now. A waiting group cannot while parked rows hold the memory that it needs."""
        return bool(self.branches or self._returning or (self._waiting and self._fits(self._waiting[0])))

    @property
    def steady(self) -> bool:
        """Whether rows are decoding, and no other could join them now."""
        returning = self._returning and self._decoding < self.max_rows
        return bool(self.branches) and not returning and not (self._waiting and self._fits(self._waiting[0]))

    @property
    def held(self) -> int:
        """How many rows have KV."""
        return self._decoding + len(self._parked)

    def submit(self, siblings: abc.Sequence[Sequence]) -> None:
        """Queues rows of one prompt. They enter together, unless they could never fit at once."""
        room = (self.max_tokens - len(siblings[0].prompt)) // self.span
        size = max(1, min(self.max_rows, room))
        self._waiting.extend(list(siblings[start : start + size]) for start in range(0, len(siblings), size))

    def resume(self, row: Sequence) -> None:
        if row.tokens:
            self.span = max(self.span, row.limit or 0)
            self._returning.append(row)
        else:  # it was cut back to its prompt, whose last hidden state is not kept
            self.release(row)
            self.submit([row])

    def release(self, row: Sequence) -> None:
        del self._parked[row]

    def readmit(self) -> list[Branch]:
        """Appends branches for the rows that resume, and returns those branches. Their memory is already counted."""
        alike: dict[tuple[_Parked, tuple[int, ...]], list[Sequence]] = {}
        for _ in range(min(len(self._returning), self.max_rows - self._decoding)):
            row = self._returning.popleft()
            alike.setdefault((self._parked.pop(row), tuple(row.tokens)), []).append(row)
        before = len(self.branches)
        for (parked, tokens), rows in alike.items():
            self._restores.append((parked.slot, len(self.branches)))
            self.branches.append(Branch(parked.prompt_slot, rows, shared_prefix(parked.tokens, tokens[:-1])))
        return self.branches[before:]

    def admit(self) -> list[Branch]:
        """Appends the waiting groups that fit, one branch each, and returns those branches."""
        before = len(self.branches)
        while self._waiting and self._fits(self._waiting[0]):
            taken = self._prompts()
            slot = next(slot for slot in count() if slot not in taken)
            self.branches.append(Branch(slot, self._waiting.popleft()))
        return self.branches[before:]

    def settle(self) -> Moves:
        """After branches are appended: brings the resumed ones their KV, and moves parked KV out of their way."""
        restores, self._restores = self._restores, []
        return [(slot, to) for slot, to in restores if slot != to] + self._clear_branches()

    def separate(self) -> Moves:
        """Gives every row a branch of its own, so that no branch has to fork for any number of draws."""
        moves = []
        for slot, branch in enumerate(list(self.branches)):
            self.branches[slot] = Branch(branch.prompt_slot, branch.rows[:1])
            for row in branch.rows[1:]:
                moves.append((slot, len(self.branches)))
                self.branches.append(Branch(branch.prompt_slot, [row]))
        return moves + self._clear_branches()

    def advance(self) -> Moves:
        """After a draw: drops or parks finished rows, and forks branches."""
        children = [(slot, child) for slot, branch in enumerate(self.branches) for child in self._fork(slot, branch)]
        placed: dict[int, Branch] = {}
        moving = []
        for slot, branch in children:
            if slot < len(children) and slot not in placed:
                placed[slot] = branch
            else:
                moving.append((slot, branch))
        free = [slot for slot in range(len(children)) if slot not in placed]
        placed.update((to, branch) for to, (_, branch) in zip(free, moving, strict=True))
        self.branches = [placed[slot] for slot in range(len(children))]
        return [(slot, to) for to, (slot, _) in zip(free, moving, strict=True)] + self._clear_branches()

    def _fork(self, slot: int, branch: Branch) -> list[Branch]:
        by_token: dict[int, list[Sequence]] = {}
        parked = None
        for row in branch.rows:
            if row.finish_reason is None:
                by_token.setdefault(row.tokens[-1], []).append(row)
            elif row.resumable:
                self._parked[row] = parked = parked or _Parked(slot, branch.prompt_slot, row.tokens[:-1])
        return [Branch(branch.prompt_slot, rows) for rows in by_token.values()]

    def _clear_branches(self) -> Moves:
        everyone = dict.fromkeys(self._parked.values())
        taken = {parked.slot for parked in everyone}
        free = (slot for slot in count(len(self.branches)) if slot not in taken)
        moves = []
        for parked in everyone:
            if parked.slot < len(self.branches):
                moves.append((parked.slot, next(free)))
                parked.slot = moves[-1][1]
        return moves

    @property
    def _decoding(self) -> int:
        return sum(len(branch.rows) for branch in self.branches)

    def _prompts(self) -> dict[int, int]:
        """The length of the prompt in each slot that is in use."""
        parked = {held.prompt_slot: len(row.prompt) for row, held in self._parked.items()}
        return parked | {branch.prompt_slot: len(branch.prompt) for branch in self.branches}

    def _fits(self, group: list[Sequence]) -> bool:
        if self._decoding + len(self._returning) + len(group) > self.max_rows:
            return False
        prompts = [len(group[0].prompt), *self._prompts().values()]
        tokens = len(prompts) * max(prompts) + (self.held + len(group)) * self.span
        return tokens <= self.max_tokens or not self.held
