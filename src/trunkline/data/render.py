"""The one place where text becomes token ids. It owns the special tokens."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import jinja2

from trunkline.errors import TrunklineError, first_line

Chat = list[dict[str, Any]]


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        model_stop_ids: Sequence[int] = (),
        decoder_start: int | None = None,
        template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.decoder_start = decoder_start  # set for an encoder-decoder
        self._model_stop_ids, self._template_kwargs = model_stop_ids, template_kwargs or {}

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """What ends a reply, according to the tokenizer, the generation config and the chat template."""
        ids = [self.tokenizer.eos_token_id, *self._model_stop_ids, self._end_of_turn()]
        return tuple(dict.fromkeys(token for token in ids if token is not None))

    def prompt(self, prompt: str | Chat) -> list[int]:
        """The ids that inference would continue from."""
        if not isinstance(prompt, str):
            continuing = prompt[-1]["role"] == "assistant"
            return self._encode(
                self._chat(prompt, add_generation_prompt=not continuing, continue_final_message=continuing)
            )
        ids, (before, after) = self._encode(prompt), self._special_tokens
        if ids[: len(before)] != before:
            ids = before + ids
        if self.decoder_start is not None and ids[len(ids) - len(after) :] != after:
            ids += after  # on a causal model, a closing EOS would end the text before the reply
        if not ids and self.tokenizer.bos_token_id is None:
            raise TrunklineError("the prompt is empty, and the tokenizer has no BOS token to start from")
        return ids or [self.tokenizer.bos_token_id]

    def text(self, ids: Sequence[int], *, special: bool = False) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=not special))

    def _encode(self, text: str) -> list[int]:
        try:
            return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        except TypeError as error:
            raise TrunklineError("the text is not valid Unicode: it holds half of a surrogate pair") from error

    def _chat(self, messages: Chat, **options: Any) -> str:
        if not self.tokenizer.chat_template and "chat_template" not in self._template_kwargs:
            raise TrunklineError("the prompt is a chat, and the tokenizer has no chat template. Set one, or use text")
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options, **self._template_kwargs))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise TrunklineError(f"the chat template refused these messages ({first_line(error)})") from error

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after plain text."""
        bare, dressed = self._encode("a"), list(self.tokenizer("a")["input_ids"])
        start = next((at for at in range(len(dressed)) if dressed[at : at + len(bare)] == bare), 0)
        return dressed[:start], dressed[start + len(bare) :]

    def _end_of_turn(self) -> int | None:
        """The marker that the template writes after an assistant's text."""
        with suppress(TrunklineError):
            text = self._chat([{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}])
            after = self._encode(text.rpartition("pong")[2].strip())
            if after and after[0] in self.tokenizer.added_tokens_decoder:
                return after[0]
        return None
