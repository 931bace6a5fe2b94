"""A talk with a model: its history, and each reply as it is sampled."""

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
    """Some samplers write a whole reply in one step, and all of them append token by token."""

    grown: Callable[[], None]

    def append(self, *arguments: Any, **keywords: Any) -> None:
        super().append(*arguments, **keywords)
        self.grown()


class Conversation:
    """Without `chat`, each text is continued by itself."""

    def __init__(
        self, setup: Setup, sampler: Sampler, spec: SamplingSpec, seed: int, system: str | None, *, chat: bool
    ) -> None:
        self.history: Chat = []
        self._setup, self._sampler, self._spec, self._seed, self._chat = setup, sampler, spec, seed, chat
        self._system: Chat = [] if system is None else [{"role": "system", "content": system}]
        self._replies = 0

    def reply(self, text: str, show: Callable[[str], None]) -> None:
        """Shows the reply piece by piece and ends its line. One that Ctrl-C stops stays in the history as it stood."""
        question, shown = {"role": "user", "content": text}, ""
        prompt, room = self._fitted(question)

        def grown(last: bool = False) -> None:
            nonlocal shown
            written = self._setup.renderer.plain_reply(row.tokens)
            whole = written if last else written.rstrip("\ufffd")  # the first bytes of a character
            if new := whole[shared_prefix([*map(ord, shown)], [*map(ord, whole)]) :]:
                shown = whole
                show(new)

        self._replies += 1
        row = _Watched(tuple(prompt), np.random.default_rng([self._seed, self._replies]), grown=grown)
        spec = replace(self._spec, max_new_tokens=room)
        try:
            with self._sampler.open(spec) as stream, stream.running():
                stream.submit([row])
                while stream.ready:
                    stream.step()
            grown(last=True)
        finally:
            if self._chat and (shown or row.finish_reason):
                self.history += [question, {"role": "assistant", "content": shown}]
            show("\n")
        if row.finish_reason == "length":
            cause = "--max_completion_length" if room == self._spec.max_new_tokens else "the end of the model's context"
            notice(f"The reply was cut off at {room} tokens, by {cause}.")

    def _fitted(self, question: dict[str, str]) -> tuple[list[int], int]:
        """The prompt and the most tokens for its reply, once enough of the oldest exchanges are forgotten."""
        renderer, context, wanted = self._setup.renderer, self._setup.source.context, self._spec.max_new_tokens
        shares = renderer.decoder_start is None  # whether the reply takes room from the prompt
        for start in range(0, len(self.history) + 1, 2):
            ids = renderer.prompt(
                [*self._system, *self.history[start:], question] if self._chat else question["content"]
            )
            if context is None or len(ids) + shares * min(wanted, context // 2) <= context:
                break
        self._setup.source.check_token_ids(**{"The prompt": ids})
        if context is not None and len(ids) + shares > context:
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
        return ids, wanted if context is None else min(wanted, context - shares * len(ids))
