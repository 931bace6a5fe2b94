"""Holds a conversation with a model: it keeps the history, and shows each reply while it is sampled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trunkline._util.notices import notice
from trunkline.data.render import Chat
from trunkline.engine.setup import Setup
from trunkline.errors import TrunklineError
from trunkline.sampling.sampler import Sampler, Sequence
from trunkline.types import SamplingSpec, shared_prefix


@dataclass(eq=False, kw_only=True)
class _Watched(Sequence):
    """A sequence that calls `grown` after each token, even on a sampler that writes a whole reply in one step."""

    grown: Callable[[], None]

    def append(self, *arguments: Any, **keywords: Any) -> None:
        super().append(*arguments, **keywords)
        self.grown()


class Conversation:
    """A chat with a model. If `chat` is false, each text is continued by itself, with no history."""

    def __init__(
        self, setup: Setup, sampler: Sampler, spec: SamplingSpec, seed: int, system: str | None, *, chat: bool
    ) -> None:
        self.history: Chat = []
        self._setup, self._sampler, self._spec, self._seed, self._chat = setup, sampler, spec, seed, chat
        self._system: Chat = [] if system is None else [{"role": "system", "content": system}]
        self._replies = 0

    def reply(self, text: str, show: Callable[[str], None]) -> None:
        """Shows the reply piece by piece, then a newline.

        If Ctrl-C stops it, the history keeps the part that was shown.
        """
        question, shown = {"role": "user", "content": text}, ""
        prompt, room = self._fitted(question)

        def grown(last: bool = False) -> None:
            nonlocal shown
            written = self._setup.renderer.plain_reply(sequence.tokens)
            whole = written if last else written.rstrip("\ufffd")  # hold back an incomplete character
            if new := whole[shared_prefix([*map(ord, shown)], [*map(ord, whole)]) :]:
                shown = whole
                show(new)

        self._replies += 1
        sequence = _Watched(tuple(prompt), np.random.default_rng([self._seed, self._replies]), grown=grown)
        spec = replace(self._spec, max_new_tokens=room)
        try:
            with self._sampler.open(spec) as stream, stream.running():
                stream.submit([sequence])
                while stream.ready:
                    stream.step()
            grown(last=True)
        finally:
            if self._chat and (shown or sequence.finish_reason):
                self.history += [question, {"role": "assistant", "content": shown}]
            show("\n")
        if sequence.finish_reason == "length":
            cause = "--max_completion_length" if room == self._spec.max_new_tokens else "the end of the model's context"
            notice(f"The reply was cut off at {room} tokens, by {cause}.")

    def _fitted(self, question: dict[str, str]) -> tuple[list[int], int]:
        """Returns the prompt's ids and the token limit of its reply. It drops the oldest exchanges until both fit."""
        renderer, context, wanted = self._setup.renderer, self._setup.source.context, self._spec.max_new_tokens
        shares_context = renderer.decoder_start is None  # whether the reply takes room from the prompt
        reserved = min(wanted, context // 2) if shares_context and context else 0
        for start in range(0, len(self.history) + 1, 2):
            ids = renderer.prompt(
                [*self._system, *self.history[start:], question] if self._chat else question["content"]
            )
            if context is None or len(ids) + reserved <= context:
                break
        self._setup.source.check_token_ids(**{"The prompt": ids})
        if context is not None and len(ids) + (1 if shares_context else 0) > context:
            raise TrunklineError(
                f"That message makes a prompt of {len(ids):,} tokens, and the model's context is {context:,}. "
                "Shorten it."
            )
        if start:
            del self.history[:start]
            notice(
                f"The chat has outgrown the model's context of {context:,} tokens, so its oldest "
                f"{'exchange is' if start == 2 else f'{start // 2} exchanges are'} forgotten."
            )
        if context is None:
            return ids, wanted
        return ids, min(wanted, context - len(ids) if shares_context else context)
