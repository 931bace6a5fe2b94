"""The one place where text becomes token ids. It owns the special tokens."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import jinja2
import numpy as np
import xxhash

from trunkline.errors import TrunklineError, first_line
from trunkline.sample import Sample

Chat = list[dict[str, Any]]


@dataclass
class Needs:
    chats: bool = False

    def note(self, messages: Chat, tools: Any = None) -> None:
        self.chats = True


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

    def prompt(self, prompt: str | Chat, tools: Any = None, template_kwargs: Any = None) -> list[int]:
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

    def adapt(self, needs: Needs) -> None:
        if needs.chats and not self.tokenizer.chat_template:
            self.tokenizer.chat_template = (
                "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
                "{% if add_generation_prompt %}assistant: {% endif %}"
            )

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(
            repr((sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template)).encode()
        )

    @property
    def specimen(self) -> str:
        return ""

    def document(self, text: str, *, eos: bool = True) -> Sample:
        ids = self.prompt(text) + [self.tokenizer.eos_token_id] * eos
        return Sample.of(ids[:1], ids[1:])

    def continuation(self, prompt: str, completion: str, *, train_prompt: bool = False, eos: bool = True) -> Sample:
        return self._sample(self.prompt(prompt), self._encode(completion) + [self.tokenizer.eos_token_id] * eos)

    def chat(
        self,
        messages: Chat,
        *,
        start: int = 0,
        train: Literal["assistant", "all"] = "assistant",
        tools: Any = None,
        template_kwargs: Any = None,
    ) -> list[Sample]:
        turns = [at for at in range(max(start, 1), len(messages)) if messages[at]["role"] == "assistant"]
        contexts = [self.prompt(messages[:at]) for at in turns]
        return [
            self._sample(ids, self._encode(self._chat(messages[: at + 1]))[len(ids) :])
            for at, ids in zip(turns, contexts, strict=True)
        ]

    def _sample(self, context: list[int], targets: list[int]) -> Sample:
        if self.decoder_start is None:
            return Sample.of(context, targets)
        return Sample.of([self.decoder_start], targets, source_ids=np.array(context))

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
