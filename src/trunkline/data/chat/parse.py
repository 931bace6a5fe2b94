"""A generated reply, back as a message."""

import json
import re
from contextlib import suppress
from typing import Any

from trunkline.data.chat.needs import THINK, Message, split_reasoning

_OPEN, _CLOSE = re.compile(r"<tool_call>\s*"), re.compile(r"\s*</tool_call>")


def parse_tags(text: str) -> Message:
    """Reads `<think>` and JSON `<tool_call>` blocks. A call that is not well formed stays in the content."""
    reasoning, text = split_reasoning(text)
    if reasoning is None and text.lstrip().startswith(THINK):  # cut off while still thinking
        reasoning, text = text.lstrip().removeprefix(THINK).strip(), ""
    calls, content, done = [], "", 0
    for opening in _OPEN.finditer(text):
        if opening.start() >= done and (found := _call(text, opening.end())):
            content += text[done : opening.start()]
            calls.append(found[0])
            done = found[1]
    content = (content + text[done:]).strip()
    return {"role": "assistant", "content": content, "reasoning_content": reasoning or "", "tool_calls": calls}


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
