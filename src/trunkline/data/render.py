"""The one place where text becomes a language model's token ids. It owns the special tokens."""

import json
import re
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import xxhash

from trunkline.data.chat.branch import SampleDiff, Uncut
from trunkline.data.chat.defaults import OWN_TAGS
from trunkline.data.chat.dialogue import Dialogue, is_prefill
from trunkline.data.chat.encoder import Encoder, Ids, content_hash, encode, special_tokens
from trunkline.data.chat.fitted import Fitted
from trunkline.data.chat.needs import THINK, Chat, Feature, Message, Needs, Tools
from trunkline.data.chat.reply import parse_tags
from trunkline.data.chat.template import QUESTION, Source, Template
from trunkline.data.clock import NOW, Clock
from trunkline.errors import TrunklineError
from trunkline.types import Ints, Sample

Kwargs = Mapping[str, Any] | None
_RESERVED = {"chat_template", "add_generation_prompt", "continue_final_message", "tokenize", "conversation", "messages"}
_MARKER_TOKENS = 16  # the most that a marker of reasoning takes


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
        self._model_stop_ids, self._template_kwargs = model_stop_ids, dict(template_kwargs or {})
        self._override = self._template_kwargs.pop("chat_template", None)
        _check_names(self._template_kwargs)
        self.clock = self._template_kwargs[NOW] = Clock()
        self._last: Fitted | None = None

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """What ends a reply, according to the tokenizer, the generation config and the chat template."""
        return self._fitted.stop_ids

    @cached_property
    def unknown_id(self) -> int | None:
        """The id of text that the vocabulary lacks. None also where that token doubles as a marker, as in GPT-2."""
        unknown: int | None = self.tokenizer.unk_token_id
        return None if unknown in (self.tokenizer.bos_token_id, *self.stop_ids) else unknown

    @property
    def fingerprint(self) -> str:
        """Changes with anything here that can change a row's ids. It hashes the whole vocabulary on each use."""
        source = self._fitted.source
        named = {
            name: str(token)
            for name, token in self.tokenizer.special_tokens_map.items()
            if name != "pad_token" or name in str(source)
        }
        tokens = [content_hash(self.tokenizer), named, self._special_tokens, self.stop_ids, self.decoder_start]
        kwargs = {name: value for name, value in self._template_kwargs.items() if name != NOW}
        state = json.dumps([tokens, source, kwargs], sort_keys=True, default=str)
        return xxhash.xxh3_128_hexdigest(state.encode())

    @property
    def specimen(self) -> str:
        """A small rendered chat. It changes when the template writes something of its own accord, such as the date."""
        for messages in ([QUESTION], [{"role": "system", "content": "pong"}, QUESTION]):
            with suppress(TrunklineError):
                return self._fitted.template.prompt(messages)
        return ""

    @property
    def date(self) -> dict[str, str | None]:
        """The clock's readings that the template can write. Most templates write none."""
        return self.clock.shown_by(f"{self._fitted.source} {self._template_kwargs}")

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return dict(self._template_kwargs)

    def adapt(self, needs: Needs) -> None:
        """Gives the tokenizer a chat template that shows all of `needs`, unless it has one."""
        self._widen(needs.features, late=False)

    def prompt(self, prompt: str | Chat, tools: Tools = None, template_kwargs: Kwargs = None) -> list[int]:
        """The ids that inference would continue from."""
        return self.prompt_array(prompt, tools, template_kwargs).tolist()

    def prompt_array(self, prompt: str | Chat, tools: Tools = None, template_kwargs: Kwargs = None) -> Ids:
        """Returns the ids of `prompt` as an array, which takes a tenth of the memory of a list."""
        if not isinstance(prompt, str):
            template = self._template(prompt, tools, template_kwargs)
            if is_prefill(prompt[-1]):
                return encode(self.tokenizer, template.render(prompt, continue_final_message=True))
            return encode(self.tokenizer, template.prompt(prompt))
        return self._dressed(encode(self.tokenizer, prompt))

    def document(self, text: str, *, eos: bool = True) -> Sample:
        """Plain text, in which every token but the first is a target."""
        if self.decoder_start is not None:
            raise TrunklineError("an encoder-decoder model cannot train on plain text. Give a prompt and a completion")
        ids = self.prompt_array(text)
        return _sample([ids[:1], self._closed(ids[1:]) if eos else ids[1:]], first_target=1)

    def continuation(self, prompt: str, completion: str, *, train_prompt: bool = False, eos: bool = True) -> Sample:
        """`completion` after the very ids of `prompt`. An encoder's input is never a target."""
        encoder = Encoder(self.tokenizer)
        context = self._dressed(encoder(prompt))
        targets = encoder.after(prompt if self.decoder_start is None else "", completion)
        if eos:
            targets = self._closed(targets)
        if self.decoder_start is not None:
            return self._translation(context.astype(np.int64), targets)
        return _sample([context, targets], first_target=1 if train_prompt else len(context))

    def chat(self, messages: Chat, **options: Any) -> list[Sample]:
        """Returns the samples of `uncut_chat`, each written out in full."""
        return [one.part() if isinstance(one, SampleDiff) else one for one in self.uncut_chat(messages, **options)]

    def uncut_chat(
        self,
        messages: Chat,
        *,
        start: int = 0,
        train: Literal["assistant", "all"] = "assistant",
        tools: Tools = None,
        template_kwargs: Kwargs = None,
    ) -> Sequence[Uncut]:
        """Trains the messages from `start` on: in one sample if the template only appends, and otherwise in several."""
        if start >= len(messages):
            return []
        template, fitted = self._template(messages, tools, template_kwargs), self._fitted
        encoder = fitted.encoder()
        dialogue = Dialogue(template, fitted.markers, encoder, messages, start)
        if self.decoder_start is None:
            return dialogue.branches(everything=train == "all")
        return [
            self._translation(turn.prompt, self._closed(encoder(fitted.unclosed(turn.reply))), turn.weight)
            for turn in dialogue.turns()
        ]

    def bridge(
        self, messages: Chat, new_messages: Chat, *, closed: bool, tools: Tools = None, template_kwargs: Kwargs = None
    ) -> list[int]:
        """The ids between the sampled turn that ends `messages` and the next one, which answers `new_messages`.

        `closed` says that the sampled ids end with a stop id. If they do not, the turn's closing marker comes first.
        """
        if not messages or messages[-1]["role"] != "assistant" or not new_messages:
            raise TrunklineError("a bridge needs a chat that ends with an assistant turn, and at least one new message")
        whole = [*messages, *new_messages]
        template, fitted = self._template(whole, tools, template_kwargs), self._fitted
        dialogue = Dialogue(template, fitted.markers, fitted.encoder(), whole)
        return dialogue.bridge(len(messages), fitted.stop_texts, closed=closed).tolist()

    def parse_reply(self, text: str, *, prompt: str = "", tools: Tools = None) -> Message:
        """A reply, decoded with its special tokens, as a message with content, reasoning_content and tool_calls.

        The tokenizer's `response_template` reads it, after `prompt`, if there is one that still fits the template.
        """
        fitted = self._fitted
        if getattr(self.tokenizer, "response_template", None) and not fitted.template.fixes & OWN_TAGS:
            with suppress(ValueError, TypeError, LookupError):  # a malformed reply is ordinary text
                parsed = self.tokenizer.parse_response(text, prefix=prompt, tools=tools)
                reasoning = parsed.get("reasoning_content") or parsed.get("thinking") or ""
                content, calls = parsed.get("content") or "", parsed.get("tool_calls") or []
                return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}
        return parse_tags(fitted.unclosed(text), prompt, fitted.markers.thought)

    def text(self, ids: Sequence[int], *, special: bool = False) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=not special))

    def reply_text(self, ids: Sequence[int]) -> str:
        """Decodes without special tokens. Reasoning that such tokens set apart gets `<think>` tags in their place."""
        tags = self._fitted.hidden_markers
        parts = re.split(f"({'|'.join(map(re.escape, tags))})", self.text(ids, special=True)) if tags else []
        if len(parts) < 2:
            return self.text(ids)
        parts[::2] = (self.text(encode(self.tokenizer, part).tolist()) for part in parts[::2])
        parts[1::2] = (tags[marker] for marker in parts[1::2])
        return "".join(parts)

    def plain_reply(self, ids: Sequence[int]) -> str:
        """Returns the text of a sampled reply, without the token that ended it."""
        return self.reply_text(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def opens_thought(self, ids: Sequence[int]) -> bool:
        """Tells whether `ids` end with a marker that opens reasoning."""
        own = (marker for marker, tag in self._fitted.hidden_markers.items() if tag == THINK)
        return self.text(ids[-_MARKER_TOKENS:], special=True).rstrip().endswith((THINK, *own))

    @property
    def _fitted(self) -> Fitted:
        """Follows the tokenizer, whose template the caller may replace."""
        source: Source | None = self._override or self.tokenizer.chat_template
        if self._override and isinstance(self.tokenizer.chat_template, dict):
            source = self.tokenizer.chat_template.get(self._override, source)
        if self._last is None or self._last.source != source:
            self._last = Fitted(self.tokenizer, source, self._template_kwargs, self._model_stop_ids)
        return self._last

    def _widen(self, features: Set[Feature], *, late: bool) -> None:
        old = self._fitted
        if features <= old.features:
            return
        bos = self.tokenizer.bos_token_id in self._special_tokens[0]
        self._last = old.widened(features, bos=bos, encoder_decoder=self.decoder_start is not None, late=late)
        self.tokenizer.chat_template, self._override = self._last.source, None

    def _template(self, messages: Chat, tools: Tools, kwargs: Kwargs) -> Template:
        """The template for one row, once it is known to show all that the row holds."""
        if not messages:
            raise TrunklineError("the chat has no messages")
        needs = Needs()
        needs.note(messages, tools or (kwargs or {}).get("tools") or self._template_kwargs.get("tools"))
        self._widen(needs.features, late=True)
        fitted = self._fitted
        fitted.check(needs.features)
        if not tools and not kwargs:
            return fitted.template
        given = {name: value for name, value in (kwargs or {}).items() if value is not None}
        _check_names(given)
        return replace(fitted.template, tools=tools, kwargs=self._template_kwargs | given)

    def _dressed(self, ids: Ids) -> Ids:
        """Returns the ids of a plain prompt with the special tokens that the tokenizer gives it."""
        before, after = self._special_tokens
        if ids[: len(before)].tolist() != before:
            ids = np.insert(ids, 0, before)
        if self.decoder_start is not None and ids[len(ids) - len(after) :].tolist() != after:
            ids = np.insert(
                ids, len(ids), after
            )  # on a causal model, a closing EOS would end the text before the reply
        if not len(ids) and self.tokenizer.bos_token_id is None:
            raise TrunklineError("the prompt is empty, and the tokenizer has no BOS token to start from")
        return ids if len(ids) else np.array([self.tokenizer.bos_token_id], np.int32)

    def _closed(self, ids: Ids) -> Ids:
        """`ids` with exactly one EOS at the end."""
        eos = self.tokenizer.eos_token_id
        if eos is None and not self.stop_ids:
            raise TrunklineError("the tokenizer has no EOS token to end the text with. Set its eos_token")
        eos, end = self.stop_ids[0] if eos is None else eos, len(ids)
        while end and ids[end - 1] == eos:
            end -= 1
        return np.append(ids[:end], np.int32(eos))

    def _translation(self, source: Ints, targets: Ids, weight: float = 1.0) -> Sample:
        sample = _sample([np.array([self.decoder_start], np.int32), targets], first_target=1, weight=weight)
        return replace(sample, source_ids=source)

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        return special_tokens(self.tokenizer)


def _sample(parts: list[Ids], first_target: int, weight: float = 1.0) -> Sample:
    ids = np.concatenate(parts, dtype=np.int64)
    weights = np.zeros(len(ids), np.float32)
    weights[first_target:] = weight
    return Sample(ids, weights)


def _check_names(kwargs: Mapping[str, Any]) -> None:
    if taken := sorted(_RESERVED & kwargs.keys()):
        raise TrunklineError(f"chat_template_kwargs cannot set {taken[0]!r} here. Remove it")
