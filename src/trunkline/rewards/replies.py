"""Extracts the text of a completion, given as a string or as messages, and separates the thinking from the rest."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Reply = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_THOUGHT = r"(?:seed:)?think(?:ing)?|thought|reasoning|scratchpad"
_OPENS = re.compile(rf"<(?:{_THOUGHT})>|\[THINK\]|<\|begin_of_thought\|>|<\|channel\|>analysis", re.I)
_CLOSES = re.compile(rf"</(?:{_THOUGHT})>|\[/THINK\]|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>", re.I)
_FENCED = re.compile(r"```(?:json)?(.*)```", re.I | re.S)


def whole_text(reply: Reply) -> str:
    """Returns the text of the last assistant message, with any `reasoning_content` put back in `<think>` tags."""
    if isinstance(reply, str):
        return reply
    messages = [reply] if isinstance(reply, Mapping) else reply
    last = next((m for m in reversed(messages) if m.get("role", "assistant") == "assistant"), {})
    reasoning = last.get("reasoning_content")
    return (f"<think>{reasoning}</think>" if reasoning else "") + content_text(last)


def text_after_thinking(reply: Reply) -> str:
    """Returns the text after the thinking, up to any thinking block that is never closed.

    The chat template may have opened the block in the prompt, so a closing tag alone also ends the thinking.
    """
    after = _CLOSES.split(whole_text(reply))[-1]
    return _OPENS.split(after, maxsplit=1)[0].strip()


def content_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def tagged_answers(text: str) -> list[str]:
    """Returns the content of each closed `<answer>` block."""
    return [block.strip() for block in re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.I | re.S)]


def unfenced(text: str) -> str:
    """Returns the content of the fence if all of `text` is one JSON code fence, and otherwise `text` itself."""
    return fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
