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

_OPENING = re.compile(rf"\s*{THINK}\s*")
_THINKING_OFF = (
    "the turn has reasoning, and the template's generation prompt leaves no room for it. "
    "Set enable_thinking to true in chat_template_kwargs, or remove the reasoning"
)


def reply_text(template: Template, history: Chat, prompt: str, message: Message) -> str:
    """What follows `prompt`, which is `template.prompt(history)`. No part of `message` is left out."""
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
    """What follows `prompt` when it stops inside the last of `messages`, of which `rest` is the new part."""
    whole, content = template.render(messages), rest.get("content") or ""
    reply = whole[len(prompt) :] if whole.startswith(prompt) else content + ending
    _check(reply, rest, rest.get("reasoning_content") or "", content)
    return reply


def _opens_block(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def _has_place_for_reasoning(template: Template) -> bool:
    """Whether the model has a reasoning format of its own. If not, inline tags are ordinary text."""
    return not template.fixes & THINK_TAGS and shows_reasoning(template)


def _written(template: Template, history: Chat, prompt: str, message: Message) -> str:
    reply = _following(template, history, prompt, message)
    return _without_history(template, message) if reply is None else reply


def _with_reasoning(template: Template, history: Chat, prompt: str, message: Message, reply: str) -> str:
    """Puts the turn's reasoning before `reply`, if the template shows reasoning only in the other kind of turn.

    Early Gemma 4 templates write the thought channel before a call, and leave it out before text.
    """
    # The turn's own words are no evidence: a short thought may well be a part of the answer.
    if SENTINEL in _written(template, history, prompt, message | {"reasoning_content": SENTINEL}):
        return reply
    markers = thought_markers(template)
    return reply if markers is None else markers.opening + message["reasoning_content"] + markers.closing + reply


def _following(template: Template, history: Chat, prompt: str, message: Message) -> str | None:
    """The rest of the rendered chat, unless adding the turn changes the text before it."""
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
        opening = _OPENING.match(whole, len(head))
        return whole[opening.end() if opening else len(head) :]
    return None


def _without_history(template: Template, message: Message) -> str:
    """The turn as the template writes it after a single question, where there is no history to rewrite."""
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


_OPEN, _CLOSE = re.compile(r"<tool_call>\s*"), re.compile(r"\s*</tool_call>")
# Reasoning models write these, and some of their templates never do.
_KNOWN_MARKERS = (
    ThoughtMarkers(THINK, END_THINK),
    ThoughtMarkers("[THINK]", "[/THINK]"),  # Mistral
    ThoughtMarkers("<|channel>thought", "<channel|>"),  # Gemma 4
)


def hidden_markers(tokenizer: Any, own: ThoughtMarkers | None) -> dict[str, str]:
    """Maps each marker of reasoning that holds a special token, and so is lost in decoding, to the text to show."""
    tags: dict[str, str] = {}
    for markers in filter(None, (own, *_KNOWN_MARKERS)):
        tags |= {markers.opening.strip(): THINK, markers.closing.strip(): END_THINK, markers.answer.strip(): ""}
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return {marker: tag for marker, tag in tags.items() if any(token in marker for token in special)}


def parse_tags(text: str, prompt: str = "", markers: ThoughtMarkers | None = None) -> Message:
    """Reads the reasoning, and JSON `<tool_call>` blocks. A call that is not well formed stays in the content."""
    reasoning, text = _reasoning(text, prompt, markers)
    calls, content, done = [], "", 0
    for opening in _OPEN.finditer(text):
        if opening.start() >= done and (found := _call(text, opening.end())):
            content += text[done : opening.start()]
            calls.append(found[0])
            done = found[1]
    content = (content + text[done:]).strip()
    return {"role": "assistant", "content": content, "reasoning_content": reasoning or "", "tool_calls": calls}


def _reasoning(text: str, prompt: str, markers: ThoughtMarkers | None) -> tuple[str | None, str]:
    """Splits off the reasoning, in the template's own markers or in `<think>` tags. It may have been cut off."""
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
    """The call whose JSON begins at `start`, and where its closing tag ends."""
    with suppress(ValueError, RecursionError):
        call, end = json.JSONDecoder().raw_decode(text, start)
        closing = _CLOSE.match(text, end)
        if closing and isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                return {"type": "function", "function": {"name": call["name"], "arguments": arguments}}, closing.end()
    return None
