"""A line of completions.jsonl in the shape that the page shows: turns of text, cut to size."""

import json
from collections.abc import Mapping
from typing import Any

from trunkline._util.notices import printable

MAX_TURNS = 40
LABEL_CHARACTERS = 300
_KNOWN = {"step", "group", "row", "prompt", "completion", "finish_reason", "reward", "rewards", "advantage"}

# What kind of text it is, its heading, and the text, as [whole] or [start, characters left out, end]
Turn = tuple[str, str, list[str | int]]


def completion(line: Mapping[str, Any], limit: int | None) -> dict[str, Any]:
    rewards, extra = line.get("rewards"), line.get("extra")
    columns = {name: value for name, value in line.items() if name not in _KNOWN | {"extra", "discarded"}}
    columns |= extra if isinstance(extra, dict) else {}
    return {
        "turns": turns(line.get("completion"), limit),
        "finish": label(line.get("finish_reason")),
        "reward": number(line.get("reward")),
        "rewards": [[label(name), number(v)] for name, v in rewards.items()] if isinstance(rewards, dict) else [],
        **({"advantage": number(line["advantage"])} if "advantage" in line else {}),
        "extra": [[label(name), _cut(_text(value), limit and LABEL_CHARACTERS)] for name, value in columns.items()],
    }


def turns(content: Any, limit: int | None) -> list[Turn]:
    """A text or a chat, in about `limit` characters."""
    is_chat = isinstance(content, list) and all(isinstance(message, dict) for message in content)
    found = [part for message in content for part in _parts(message)] if is_chat else [("text", "", _text(content))]
    if limit is None:
        return [(kind, heading, _cut(text, None)) for kind, heading, text in found]
    if (extra := len(found) - MAX_TURNS) > 1:
        found[MAX_TURNS // 2 : -MAX_TURNS // 2] = [("gap", f"{extra:,} turns left out", "")]
    # Short turns stay whole, and the long ones share what is left.
    sizes = sorted(len(text) for _, _, text in found)
    share = max(((limit - sum(sizes[:at])) // (len(sizes) - at) for at in range(len(sizes))), default=limit)
    return [(kind, heading, _cut(text, share)) for kind, heading, text in found]


def _parts(message: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    role, calls = label(message.get("role")), message.get("tool_calls") or []
    parts = [("thinking", "thinking", _text(thought))] if (thought := message.get("reasoning_content")) else []
    if message.get("content") or not (parts or calls):
        heading = f"{role}: {label(message['name'])}" if message.get("name") else role
        parts.append(("tool" if role == "tool" else "text", heading, _content(message.get("content"))))
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else call
        if isinstance(function, dict) and "name" in function:
            parts.append(("call", f"calls {label(function['name'])}", _text(function.get("arguments"))))
        else:
            parts.append(("call", "calls", _text(function)))
    return parts


def _content(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "".join(_text(part["text"]) for part in content)
    return _text(content)


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cut(text: str, limit: int | None) -> list[str | int]:
    """The end stays as well as the start, since that is where an answer is."""
    if limit is None or len(text) <= limit + 40:
        return [printable(text)]
    half = limit // 2
    return [printable(text[:half]), len(text) - 2 * half, printable(text[len(text) - half :])]


def label(value: Any) -> str:
    text = _text(value)
    return printable(text if len(text) <= LABEL_CHARACTERS else text[:LABEL_CHARACTERS] + "…")


def number(value: Any) -> float | None:
    """To six figures, or None for anything but a finite number."""
    return float(f"{value:.6g}") if isinstance(value, int | float) and abs(value) < 1e300 else None


def script_json(value: Any) -> bytes:
    """JSON that can stand inside a script element, which only a "<" can end or upset."""
    return (
        json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", r"\u003c").encode()
    )
