"""The public surface as (owner, item) pairs. `python -m tests.surface` adds the new ones to `surface.txt`."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path
from unittest import mock

import trunkline.compat
from trunkline.cli.main import COMMANDS, main
from trunkline.config.options import Options

PINS = Path(__file__).with_suffix(".txt")
HEADER = "# What programs may rely on. Nothing here may change or go. `python -m tests.surface` adds to it.\n"
# Of these classes, only the members that the manual names are public. The others serve the trainers.
IN_THE_MANUAL = ("Engine", "Sample", "Scores", "SFT", "GRPO")


def modules():
    """Those that say what they export."""
    names = ["trunkline", "trunkline.methods", "trunkline.rewards"]
    names += [found.name for found in pkgutil.walk_packages(trunkline.compat.__path__, "trunkline.compat.")]
    return [module for module in map(importlib.import_module, names) if hasattr(module, "__all__")]


def parameters(function):
    """Each with its place, if it has one, and its default."""
    for at, one in enumerate(inspect.signature(function).parameters.values()):
        if one.name != "self":
            place = {one.KEYWORD_ONLY: "", one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, f"{at}:")
            yield place + one.name + ("" if one.default is one.empty else f"={literal(one.default)}")


def literal(value):
    plain = isinstance(value, bool | int | float | str | tuple | list | dict | None)
    return repr(value).replace(" ", "\\x20" if isinstance(value, str) else "") if plain else "..."


def members(cls):
    if issubclass(cls, Options):
        yield from (f"{field.name}={literal(field.default)}" for field in dataclasses.fields(cls))
        yield from [*(field.name for field in dataclasses.fields(cls)), *cls.aliases, *cls.unsupported]
        yield from ("to_dict()", "to_json_string()")
        return
    ours = [base for base in cls.__mro__ if base.__module__.startswith("trunkline")]
    for name in {name for base in ours for name in vars(base) if name in ("__init__", "__call__") or name[0] != "_"}:
        if cls.__name__ in IN_THE_MANUAL and not documented(cls, name):
            continue
        if callable(member := getattr(cls, name)) and inspect.isroutine(member):
            yield f"{name}()"
            yield from (f"{name}({one})" for one in parameters(member))
        elif not isinstance(member, type | str | None):
            yield name


def documented(cls, name):
    if name == "__init__":
        return not cls.__module__.startswith(("trunkline.methods.grpo", "trunkline.methods.sft", "trunkline.model"))
    pages = (PINS.parents[1] / "docs" / page for page in ("engine.md", "adding-a-method.md"))
    return any(re.search(rf"`(\w+\.)*{name}\b", page.read_text(encoding="utf-8")) for page in pages)


def flags(command):
    parsers = []
    caught = mock.patch.object(argparse.ArgumentParser, "print_help", lambda self, *_: parsers.append(self))
    with caught, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return {flag for action in parsers[0]._actions for flag in action.option_strings if not flag.startswith("--no_")}


def current():
    pairs = {(f"trunkline-{command}", flag) for command in COMMANDS for flag in flags(command)}
    for module in modules():
        for name in module.__all__:
            value, owner = getattr(module, name), f"{module.__name__}.{name}".removeprefix("trunkline.")
            pairs.add((module.__name__, name))
            if inspect.isclass(value):
                pairs |= {(owner, item) for item in members(value)}
            elif inspect.isroutine(value):
                pairs |= {(owner, f"({one})") for one in parameters(value)}
    return pairs


def pinned():
    """A paragraph is its owners, a line with a colon, and the items that each of them has."""
    pairs = set()
    for paragraph in PINS.read_text().split("\n\n")[1:] if PINS.exists() else ():
        owners, items = paragraph.split("\n:\n")
        pairs |= {(owner, item) for owner in owners.split() for item in items.split()}
    return pairs


def write(pairs):
    owners, groups = {}, {}
    for owner, item in sorted(pairs):
        owners.setdefault(item, []).append(owner)
    for item, shared in sorted(owners.items()):
        groups.setdefault(" ".join(shared), []).append(item)
    wrap = textwrap.TextWrapper(120, break_long_words=False, break_on_hyphens=False).fill
    paragraphs = [f"\n{wrap(who)}\n:\n{wrap(' '.join(items))}\n" for who, items in sorted(groups.items())]
    PINS.write_text(HEADER + "".join(paragraphs))


if __name__ == "__main__":
    write(pinned() | current())
