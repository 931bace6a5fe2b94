"""Tool definitions and calls, in OpenAI's form."""

from typing import Any

from trunkline.data.layouts.columns import is_blank
from trunkline.data.layouts.values import mapping, plain, shown, structure, text
from trunkline.data.sources.record import BadRow


def read_tools(value: Any, *, padded: bool) -> list[dict[str, Any]]:
    return [_tool(mapping(tool, "a tool"), padded) for tool in _several(value, "'tools'")]


def read_calls(value: Any, *, padded: bool) -> list[dict[str, Any]]:
    return [_call(mapping(call, "a tool call"), padded) for call in _several(value, "a tool call")]


def _several(value: Any, what: str) -> list[Any]:
    value = None if is_blank(value) else structure(value, what)
    return [] if value is None else value if isinstance(value, list) else [value]


def _tool(tool: dict[str, Any], padded: bool) -> dict[str, Any]:
    bare = {key: value for key, value in tool.items() if key not in ("type", "function")}
    function = bare if tool.get("function") is None else mapping(tool["function"], "a tool's 'function'")
    function = {"parameters" if k == "input_schema" else k: v for k, v in function.items() if v is not None}
    _name(function, "a tool")
    if isinstance(function.get("parameters"), str):
        function["parameters"] = mapping(function["parameters"], "a tool's 'parameters'")
    return {"type": "function", "function": plain(function, nulls=not padded)}


def _call(call: dict[str, Any], padded: bool) -> dict[str, Any]:
    function = call if call.get("function") is None else mapping(call["function"], "a tool call's 'function'")
    name = _name(function, "a tool call")
    given = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key) is not None), "")
    arguments = {} if is_blank(given) else mapping(given, f"'arguments' in the call to {name[:60]!r}")
    arguments = plain(arguments, nulls=not padded or isinstance(given, str))
    identity = {} if call.get("id") is None else {"id": text(call["id"], "a tool call's 'id'", numbers=True)}
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **identity}


def _name(function: dict[str, Any], what: str) -> str:
    name = function.get("name")
    if not isinstance(name, str) or not name:
        raise BadRow(f"{what} needs a 'name', and one is {shown(function)}")
    return name
