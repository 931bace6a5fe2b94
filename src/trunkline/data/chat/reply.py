"""Turns an assistant message into the text that a model must write, and a generated reply back into a message."""

import json
import re
from contextlib import suppress
from typing import Any

from trunkline.data.chat.defaults import THINK_TAGS, Fix
from trunkline.data.chat.needs import END_THINK, THINK, Chat, Message, split_reasoning
from trunkline.data.chat.template import (
    ANSWER,
    QUESTION,
    SENTINEL,
    Refusal,
    Template,
    ThoughtMarkers,
    shared_start,
    shows_reasoning,
    thought_markers,
)
from trunkline.errors import TrunklineError

_THINK_OPEN = re.compile(rf"\s*{THINK}\s*")
_THINKING_OFF = (
    "the turn has reasoning, and the template's generation prompt leaves no room for it. "
    "Set enable_thinking to true in chat_template_kwargs, or remove the reasoning"
)
_CALL_OPEN, _CALL_CLOSE = re.compile(r"<tool_call>\s*"), re.compile(r"\s*</tool_call>")
# Reasoning models write these markers, even when their template never does.
_KNOWN_MARKERS = (
    ThoughtMarkers(THINK, END_THINK),
    ThoughtMarkers("[THINK]", "[/THINK]"),  # Mistral
    ThoughtMarkers("<|channel>thought", "<channel|>"),  # Gemma 4
)


def reply_text(template: Template, history: Chat, prompt: str, message: Message) -> str:
    """Returns the text of `message` that follows `prompt`, which is `template.prompt(history)`.

    It is an error if the template leaves out any part of the message.
    """
    reasoning, content = message.get("reasoning_content"), message.get("content") or ""
    opened = _opens_block(prompt)
    if not reasoning:
        reasoning, content = split_reasoning(content)
        moved = Fix.INLINE in template.fixes and message.get("tool_calls")
        if reasoning is not None and (opened or moved or _has_place_for_reasoning(template)):
            message = message | {"content": content, "reasoning_content": reasoning}
    if reasoning and prompt.rstrip().endswith(END_THINK):
        raise TrunklineError(_THINKING_OFF)

    reply = _written(template, history, prompt, message)
    if opened and END_THINK not in reply:
        reply = f"{reasoning or ''}\n{END_THINK}\n\n{reply}"
    elif message.get("reasoning_content"):
        reply = _with_reasoning(template, history, prompt, message, reply)
    _check(reply, message, reasoning or "", content)
    return reply


def prefilled_reply(template: Template, messages: Chat, prompt: str, rest: Message, ending: str) -> str:
    """Returns the text after a `prompt` that stops inside the last message. `rest` is that message's remainder."""
    whole, content = template.render(messages), rest.get("content") or ""
    reply = whole[len(prompt) :] if whole.startswith(prompt) else content + ending
    _check(reply, rest, rest.get("reasoning_content") or "", content)
    return reply


def _opens_block(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def _has_place_for_reasoning(template: Template) -> bool:
    """Returns whether the model has its own reasoning format. If not, inline tags are ordinary text."""
    return not template.fixes & THINK_TAGS and shows_reasoning(template)


def _written(template: Template, history: Chat, prompt: str, message: Message) -> str:
    reply = _following(template, history, prompt, message)
    return _without_history(template, message) if reply is None else reply


def _with_reasoning(template: Template, history: Chat, prompt: str, message: Message, reply: str) -> str:
    """Puts the turn's reasoning before `reply`, if the template shows reasoning only in the other kind of turn.

    Early Gemma 4 templates write the thought channel before a call, and leave it out before text.
    """
    # Test with a sentinel, because a short thought may also occur in the answer by chance.
    if SENTINEL in _written(template, history, prompt, message | {"reasoning_content": SENTINEL}):
        return reply
    markers = thought_markers(template)
    return reply if markers is None else markers.opening + message["reasoning_content"] + markers.closing + reply


def _following(template: Template, history: Chat, prompt: str, message: Message) -> str | None:
    """Returns the text that `message` adds after `prompt`, or None if adding it changes the earlier text."""
    whole = template.render([*history, message])
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    if not message.get("reasoning_content"):
        # The prompt may open a reasoning block that the template closes only if there is something in it.
        with suppress(Refusal):
            filled = template.render([*history, message | {"reasoning_content": SENTINEL}])
            if filled.startswith(prompt + SENTINEL):
                return filled[len(prompt + SENTINEL) :]
    if _opens_block(prompt) and whole.startswith(head := prompt.rstrip().removesuffix(THINK)):
        opening = _THINK_OPEN.match(whole, len(head))
        return whole[opening.end() if opening else len(head) :]
    return None


def _without_history(template: Template, message: Message) -> str:
    """Renders the turn after a single question, where the template has no history to rewrite."""
    prompt = template.prompt([QUESTION])
    reply = _following(template, [QUESTION], prompt, message)
    if reply is not None:
        return reply
    # The generation prompt ends in text that a finished turn lacks, such as an empty reasoning block.
    head = shared_start(prompt, template.render([QUESTION, ANSWER]))
    whole = template.render([QUESTION, message])
    if message.get("reasoning_content") and prompt[len(head) :].strip():
        raise TrunklineError(_THINKING_OFF)
    if QUESTION["content"] not in head or not whole.startswith(head):
        raise TrunklineError("the chat template's assistant turns do not follow on from its generation prompt")
    return whole[len(head) :]


def _check(reply: str, message: Message, reasoning: str, content: str) -> None:
    names = [("tool call", call.get("function", call)["name"]) for call in message.get("tool_calls") or ()]
    for part, text in [("reasoning", reasoning), ("text", content), *names]:
        if text.strip() not in reply:
            raise TrunklineError(
                f"the chat template drops or alters an assistant turn's {part} ({text.strip()!r:.60}). "
                "Change the turn, or use another template"
            )


def hidden_markers(tokenizer: Any, own: ThoughtMarkers | None) -> dict[str, str]:
    """Maps each reasoning marker that decoding would drop, as it has a special token, to the text to show instead."""
    tags: dict[str, str] = {}
    for markers in filter(None, (own, *_KNOWN_MARKERS)):
        tags |= {markers.opening.strip(): THINK, markers.closing.strip(): END_THINK, markers.answer.strip(): ""}
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return {marker: tag for marker, tag in tags.items() if any(token in marker for token in special)}


def parse_tags(text: str, prompt: str = "", markers: ThoughtMarkers | None = None) -> Message:
    """Parses reasoning and JSON `<tool_call>` blocks into a message. A malformed call stays in the content."""
    reasoning, text = _reasoning(text, prompt, markers)
    calls, content, done = [], "", 0
    for opening in _CALL_OPEN.finditer(text):
        if opening.start() >= done and (found := _call(text, opening.end())):
            content += text[done : opening.start()]
            call, done = found
            calls.append(call)
    content = (content + text[done:]).strip()
    return {"role": "assistant", "content": content, "reasoning_content": reasoning or "", "tool_calls": calls}


def _reasoning(text: str, prompt: str, markers: ThoughtMarkers | None) -> tuple[str | None, str]:
    """Splits off the reasoning, which is in the template's markers or in `<think>` tags and may be truncated."""
    if markers and THINK not in markers.opening:
        opening, answer = markers.opening.strip(), markers.answer.strip()
        if text.lstrip().startswith(opening) or prompt.rstrip().endswith(opening):
            inside, _, rest = text.lstrip().removeprefix(opening).partition(markers.closing.strip())
            return inside.strip(), rest.lstrip().removeprefix(answer)
        text = text.lstrip().removeprefix(answer)
    reasoning, text = split_reasoning(text)
    if reasoning is None and text.lstrip().startswith(THINK):
        return text.lstrip().removeprefix(THINK).strip(), ""
    return reasoning, text


def _call(text: str, start: int) -> tuple[dict[str, Any], int] | None:
    """Returns the call whose JSON begins at `start` and the end of its closing tag, or None if it is malformed."""
    with suppress(ValueError, RecursionError):
        call, end = json.JSONDecoder().raw_decode(text, start)
        closing = _CALL_CLOSE.match(text, end)
        if closing and isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                return {"type": "function", "function": {"name": call["name"], "arguments": arguments}}, closing.end()
    return None
