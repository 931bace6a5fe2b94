"""One chat as Samples. Each trained turn is its inference prompt followed by its reply."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from trunkline.data.chat.encoder import Encoder
from trunkline.data.chat.needs import Chat, Message
from trunkline.data.chat.reply import prefilled_reply, reply_text
from trunkline.data.chat.template import SENTINEL, Markers, Refusal, Template, shared_start
from trunkline.errors import TrunklineError
from trunkline.sample import Sample, shared_prefix


def is_prefill(message: Message) -> bool:
    """Whether a prompt that ends with `message` asks the model to continue it."""
    return message["role"] == "assistant" and not message.get("tool_calls")


@dataclass(frozen=True)
class Turn:
    index: int
    prompt: str
    reply: str
    weight: float


@dataclass
class _Run:
    """A Sample in the making, which grows for as long as each prompt extends it."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)


class Dialogue:
    """`messages`, of which those from `start` on may be trained."""

    def __init__(self, template: Template, markers: Markers, encoder: Encoder, messages: Chat, start: int = 0) -> None:
        self._template, self._markers, self._encoder = template, markers, encoder
        self._messages, self._start = messages, start
        self._prefill: tuple[Message, Message] | None = None
        if 0 < start < len(messages) and is_prefill(messages[start - 1]) and messages[start]["role"] == "assistant":
            begun, rest = self._prefill = messages[start - 1], messages[start]
            joined = begun | {"loss_weight": 1} | rest | {"content": begun["content"] + (rest.get("content") or "")}
            self._messages, self._start = [*messages[: start - 1], joined, *messages[start + 1 :]], start - 1
        self._weights = [_weight(message) if at >= self._start else 0.0 for at, message in enumerate(self._messages)]

    def turns(self) -> list[Turn]:
        """The trained assistant turns. One that opens the chat has no prompt, so it is ordinary text."""
        return [
            self._turn(at)
            for at, message in enumerate(self._messages)
            if message["role"] == "assistant" and self._weights[at] and (at or self._prefill)
        ]

    def samples(self, *, everything: bool) -> list[Sample]:
        """With `everything`, the messages between the trained turns are trained too, where they first appear."""
        runs, done = [_Run()], self._start
        for turn in self.turns():
            run = self._reach(runs, turn.prompt, range(done, turn.index + 1) if everything else (), turn.index)
            reply = self._encoder.after(turn.prompt, turn.reply)
            run.text += turn.reply
            run.ids += reply
            run.weights += [turn.weight] * len(reply)
            done = turn.index + 1
        if everything and any(self._weights[done:]):
            self._reach(runs, self._template.render(self._messages), range(done, len(self._messages)), None)
        return [
            Sample(np.array(run.ids, dtype=np.int64), np.array([0, *run.weights[1:]], dtype=np.float32))
            for run in runs
            if any(run.weights[1:])
        ]

    def bridge(self, index: int, stops: Sequence[str], *, closed: bool) -> list[int]:
        """The ids from the end of the turn before `index` to the end of the generation prompt."""
        text = self._template.prompt(self._messages)
        cut = self._boundary(text, index, len(self._messages))
        before = text[:cut].rstrip()
        closer = next(filter(before.endswith, self._markers.closers), "")
        if closer:
            cut = len(before) - len(closer)
        if closed:
            cut += len(next((stop for stop in stops if text.startswith(stop, cut)), closer))
        return self._encoder.after(text[:cut], text[cut:])

    def _turn(self, at: int) -> Turn:
        history, message = self._messages[:at], self._messages[at]
        if self._prefill and at == self._start:
            begun, rest = self._prefill
            prompt = self._template.render([*history, begun], continue_final_message=True)
            reply = prefilled_reply(self._template, [*history, message], prompt, rest, self._markers.ending)
        else:
            prompt = self._template.prompt(history)
            reply = reply_text(self._template, history, prompt, message)
        missing = self._markers.after_calls if message.get("tool_calls") else self._markers.after_text
        return Turn(at, prompt, reply if reply.endswith(missing) else reply + missing, self._weights[at])

    def _reach(self, runs: list[_Run], text: str, new: Sequence[int], turn: int | None) -> _Run:
        """Extends the last run to `text`, or begins another, and weights the tokens of the messages in `new`."""
        ids, last = self._encoder(text), runs[-1]
        if not ids:
            raise TrunklineError("the chat template wrote an empty prompt")
        extends, weights, current = ids[: len(last.ids)] == last.ids, [0.0] * len(ids), 0.0
        for at in new:
            # The generation prompt of a completion's first turn belongs to the row's prompt.
            if self._weights[at] == current or at == turn == self._start:
                continue
            if at == new[0] and last.text and text.startswith(last.text):
                boundary = len(last.text)
            else:
                boundary = self._boundary(text, at, turn)
            first, current = shared_prefix(self._encoder(text[:boundary]), ids), self._weights[at]
            weights[first:] = [current] * (len(ids) - first)
        if extends:
            weights[: len(last.ids)] = last.weights
            runs.pop()
        elif new and new[0] > 0:
            first, end = (shared_prefix(self._encoder(text[:at]), ids) for at in self._aside(text, new[0] - 1, turn))
            weights[first:end] = [0.0] * (end - first)
        runs.append(_Run(text, ids, weights))
        return runs[-1]

    def _boundary(self, text: str, at: int, turn: int | None) -> int:
        """Where message `at` begins in `text`: the prompt for message `turn`, or else the whole chat."""
        if at == 0:
            return 0
        with suppress(Refusal):
            if text.startswith(before := self._template.render(self._messages[:at])):
                return len(before)
        # The template rewrote what came before. The message begins after the last closer ahead of its content.
        end = len(text) if at == turn else self._content_start(text, at, turn)
        begin = self._content_start(text, at - 1, turn)
        begin = begin if begin < end else 0
        ends = [found + len(one) for one in self._markers.closers if (found := text.rfind(one, begin, end)) >= 0]
        return end - len(text[max(ends, default=end) : end].lstrip())

    def _aside(self, text: str, at: int, turn: int | None) -> tuple[int, int]:
        """The span of the text beside the tool calls of message `at`, which a template may move behind the results."""
        message = self._messages[at]
        content = (message.get("content") or "").strip() if message.get("tool_calls") else ""
        begin = self._content_start(text, at, turn) if content else 0
        return (begin, begin + len(content)) if text.startswith(content, begin) else (0, 0)

    def _content_start(self, text: str, at: int, turn: int | None) -> int:
        """The first place where `text` would differ if the content of message `at` did."""
        marked = self._messages[:turn]
        marked[at] = marked[at] | {"content": SENTINEL}
        with suppress(Refusal):
            return len(shared_start(text, self._template.render(marked, add_generation_prompt=turn is not None)))
        return len(text)


def _weight(message: Message) -> float:
    weight = message.get("loss_weight")
    if weight is None:
        return 1.0
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise TrunklineError(f"a message's loss_weight must be a number from 0 up, and one is {weight!r:.40}")
    return float(weight)
