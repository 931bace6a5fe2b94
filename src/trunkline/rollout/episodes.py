"""Prompts to groups of finished episodes, each of which advances at its own pace."""

from collections import abc, deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from trunkline.data.prompts import Prompt, PromptEncoder
from trunkline.data.render import Chat, Renderer
from trunkline.data.rows import Row as DataRow
from trunkline.errors import TrunklineError
from trunkline.rollout.environment import Caller, Environment, EpisodeContext, EpisodeResult, Inbox, Response
from trunkline.rollout.environments import Environments
from trunkline.rollout.tools import call_format
from trunkline.rollout.transcript import Limits, Transcript, marking_thought, plain_text
from trunkline.sampling.sampler import LogitsHook, Request, Sampler, Sequence, Stream, sequences_of
from trunkline.types import Sample, SamplingSpec

T = TypeVar("T")


@dataclass(frozen=True)
class Episode:
    sample: Sample  # the prompt and every turn, with weight on sampled ids alone
    reply: str | Chat  # text for a text prompt, and otherwise the messages that follow it
    ids: list[int]  # all that follow the prompt
    turn_ids: list[list[int]]  # the sampled ids of each turn
    environment: Any = None  # the user's object
    reward: float | None = None  # from that object
    infos: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)  # turns, and any calls, failures and timeouts
    prompt: Chat | None = None  # as the environment left it, if there is one


def episode_metrics(episodes: abc.Sequence[Episode]) -> dict[str, float]:
    """Calls are per episode. Failures, which include time-outs, are per call."""
    totals: dict[str, float] = {}
    for episode in episodes:
        for name, count in episode.counts.items():
            totals[name] = totals.get(name, 0.0) + count
    metrics = {"num_turns": totals["turns"] / len(episodes)} if totals else {}
    if "calls" in totals:
        metrics["tools/call_frequency"] = totals["calls"] / len(episodes)
        metrics["tools/failure_frequency"] = totals["failures"] / max(totals["calls"], 1)
        metrics["tools/timeout_frequency"] = totals["timeouts"] / max(totals["calls"], 1)
    elif "timeouts" in totals:
        metrics["scheduler/timeout_frequency"] = totals["timeouts"] / len(episodes)
    return metrics | ({"prompts_cut": totals["cut"]} if "cut" in totals else {})


@dataclass(frozen=True)
class EpisodeRunner:
    sampler: Sampler
    renderer: Renderer
    environments: Environments
    context: int | None
    waiting: Callable[[], AbstractContextManager[Any]] = nullcontext  # is open while only tools are at work
    encoder: PromptEncoder | None = None  # holds what an environment adds to the limit on prompts

    @contextmanager
    def open(self, spec: SamplingSpec, version: int, hook: LogitsHook | None = None) -> Iterator["EpisodeBatch"]:
        """Leaving gives up the episodes that are still under way."""
        environments = self.environments
        limits = Limits(spec.max_new_tokens, environments.per_turn, environments.options.turn_limit, self.context)
        with (
            environments.lending(),
            self.sampler.open(spec, hook, limits.span if environments.multi_turn else None) as stream,
            closing(Inbox(self.waiting)) as inbox,
        ):
            yield EpisodeBatch(self, stream, inbox, limits, version)


@dataclass(eq=False)
class _Group:
    prompt: Prompt
    rows: list[Sequence]
    openings: dict[Sequence, Chat] = field(default_factory=dict)
    episodes: dict[Sequence, Episode] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return len(self.episodes) == len(self.rows)


class EpisodeBatch:
    """Only environments run off the caller's thread. The sampler and the tokenizer never do."""

    def __init__(self, runner: EpisodeRunner, stream: Stream, inbox: Inbox, limits: Limits, version: int) -> None:
        self._player, self._stream, self._inbox, self._limits, self._version = runner, stream, inbox, limits, version
        options = runner.environments.options
        self._call = Caller(options.tool_timeout, options.max_concurrent_tool_calls, inbox)
        self._format = call_format(runner.renderer) if runner.environments.schemas else None
        self._groups: deque[_Group] = deque()
        self._group_of: dict[Sequence, _Group] = {}
        self._environments: dict[Sequence, Environment] = {}
        self._transcripts: dict[Sequence, Transcript] = {}
        self._cut: set[Sequence] = set()

    def submit(self, prompt: Prompt, count: int, key: tuple[int, ...]) -> None:
        """Adds `count` episodes of `prompt`. Their draws follow from `key` and each one's number."""
        group = _Group(prompt, sequences_of(Request(prompt.ids, count, key)))
        if self._player.environments.multi_turn:
            with _blaming(prompt):
                self._start(group, key)
        else:
            self._stream.submit(group.rows)
        self._groups.append(group)
        self._group_of.update(dict.fromkeys(group.rows, group))

    @property
    def has_finished_group(self) -> bool:
        """Whether `next_group` would return at once."""
        return bool(self._groups) and self._groups[0].finished

    def next_group(self) -> list[Episode]:
        """Samples every episode until the oldest group is finished, and returns that one."""
        group = self._groups[0]
        with nullcontext() if group.finished else self._stream.running():
            while not group.finished:
                if self._stream.ready:
                    for row in self._stream.step():
                        self._end_turn(row)
                else:
                    self._inbox.wait()
                self._inbox.drain()
        self._groups.popleft()
        return [group.episodes[row] for row in group.rows]

    def _start(self, group: _Group, key: tuple[int, ...]) -> None:
        prompt, environments = group.prompt, self._player.environments
        environments.check(prompt)
        assert not isinstance(prompt.content, str)
        tools, tokenizer = environments.tools_for(prompt), self._player.renderer.tokenizer
        for number, row in enumerate(group.rows):
            name = "-".join(map(str, (*key, number)))
            context = EpisodeContext(
                deepcopy(prompt.content), deepcopy(prompt.columns), tools, name, tokenizer, self._call
            )
            self._environments[row] = environments.make(prompt)
            self._after(prompt, self._environments[row].start(context), partial(self._opened, group, row))

    def _opened(self, group: _Group, row: Sequence, opening: Chat) -> None:
        """A group enters once all its prompts are known, so that equal ones are stored once."""
        group.openings[row] = opening
        if len(group.openings) < len(group.rows):
            return
        prompt, renderer = group.prompt, self._player.renderer
        tools = self._player.environments.tools_for(prompt)
        siblings: dict[tuple[int, ...], list[Sequence]] = {}
        for one in group.rows:
            chat = group.openings[one]
            if chat != prompt.content or tools != prompt.tools:
                one.prompt = self._rendered(one, chat, tools, prompt)
            self._transcripts[one] = Transcript(one, chat, renderer, self._limits, tools, prompt.template_kwargs)
            siblings.setdefault(one.prompt, []).append(one)
        for rows in siblings.values():
            self._stream.submit(rows)

    def _rendered(self, row: Sequence, chat: Chat, tools: list[Any] | None, prompt: Prompt) -> tuple[int, ...]:
        """The ids of what an environment made of `prompt`, within a prompt's limit. It is too late to delete it."""
        encoder = self._player.encoder or PromptEncoder(self._player.renderer, 1, self._player.context)
        encoder = replace(encoder, tools=(), strategy="raise" if encoder.strategy == "raise" else "left")
        encoded = encoder(DataRow({"prompt": chat, "tools": tools, "chat_template_kwargs": prompt.template_kwargs}, ""))
        if encoded.length > len(encoded.items[0].ids):
            self._cut.add(row)
        return encoded.items[0].ids

    def _end_turn(self, row: Sequence) -> None:
        prompt = self._group_of[row].prompt
        if row in self._transcripts:
            turn = self._transcripts[row].turn(self._format)
            self._after(prompt, self._environments[row].respond(turn), partial(self._answered, row))
        else:
            text = plain_text(row.tokens, self._player.renderer)
            reply = text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
            self._record(row, reply, [list(row.tokens)])

    def _answered(self, row: Sequence, response: Response) -> None:
        if self._transcripts[row].take(response):
            self._stream.resume(row)
        else:
            self._stream.release(row)
            self._after(self._group_of[row].prompt, self._environments.pop(row).finish(), partial(self._finished, row))

    def _finished(self, row: Sequence, outcome: EpisodeResult) -> None:
        transcript = self._transcripts.pop(row)
        self._record(
            row,
            transcript.messages,
            transcript.turn_ids,
            environment=outcome.environment,
            reward=outcome.reward,
            infos=outcome.infos,
            counts={"turns": len(transcript.turn_ids), **outcome.counts} | ({"cut": 1} if row in self._cut else {}),
            prompt=transcript.prompt,
        )

    def _record(self, row: Sequence, reply: str | Chat, turn_ids: list[list[int]], **rest: Any) -> None:
        sample = row.to_sample(self._version, self._player.sampler.decoder_start)
        reply = marking_thought(row, reply, self._player.renderer)
        self._group_of.pop(row).episodes[row] = Episode(sample, reply, row.tokens, turn_ids, **rest)

    def _after(self, prompt: Prompt, work: Coroutine[Any, Any, T], then: Callable[[T], None]) -> None:
        def arrive(result: Callable[[], T]) -> None:
            with _blaming(prompt):
                then(result())

        self._inbox.start(work, arrive)


@contextmanager
def _blaming(prompt: Prompt) -> Iterator[None]:
    try:
        yield
    except TrunklineError as error:
        raise TrunklineError(f"{prompt.where}: {str(error).rstrip('.')}.") from error.__cause__
