"""Command lines and YAML files to configs. Every field is a flag, spelt with `_` or `-`.

The spelling is TRL's: `--bf16` and `--bf16 false` both work, and a list is several words. Values stay text
here, and the config converts and checks them.
"""

import argparse
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import yaml

from trunkline.config.options import Options
from trunkline.errors import TrunklineError, first_line, suggest

_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TrunklineError(f"{message}. See {self.prog} --help.")


def parse(
    argv: Sequence[str],
    command: str,
    summary: str,
    classes: Sequence[type[Options]],
    defaults: dict[str, Any] | None = None,
) -> list[Any]:
    """One config of each class. Flags override `--config`, which overrides `defaults`."""
    parser = _Parser(
        prog=f"trunkline {command}",
        usage="%(prog)s [--config FILE] [options]",
        description=summary,
        epilog="Every flag also works with dashes, as in --max-steps.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML or JSON file of options. Flags override it.")
    owners = {name: cls for cls in classes for name in _add_flags(parser, cls, defaults or {})}
    known, unknown = parser.parse_known_args([_with_underscores(word) for word in argv])
    if unknown:
        name = unknown[0].partition("=")[0]
        if not name.startswith("-"):
            parser.error(f"{name!r} follows no option that takes it")
        raise TrunklineError(f"{parser.prog} has no option {name}.{suggest(name, (f'--{o}' for o in owners))}")

    def canonical(values: dict[str, Any]) -> dict[str, Any]:
        return {owners[name].aliases.get(name, name): value for name, value in values.items()}

    flags = {name: _value(text) for name, text in vars(known).items()}
    from_file = _read(Path(vars(known)["config"]), list(owners)) if "config" in flags else {}
    flags.pop("config", None)
    values = (defaults or {}) | canonical(from_file) | canonical(flags)
    return [cls(**{name: value for name, value in values.items() if owners[name] is cls}) for cls in classes]


def given(argv: Sequence[str]) -> list[dict[str, Any]]:
    """The options in `--config` and then those in the flags, whatever their names, for a command that translates."""
    words: dict[str, list[str]] = {}
    latest = None
    for word in map(_with_underscores, argv):
        if flag := re.fullmatch(r"--([a-z][a-z0-9_]*)(?:=(.*))?", word, re.DOTALL):
            latest = words[flag[1]] = [] if flag[2] is None else [flag[2]]
        elif latest is None:
            raise TrunklineError(f"{word!r} follows no option that takes it.")
        else:
            latest.append(word)
    if len(file := words.pop("config", [""])) != 1:
        raise TrunklineError("--config takes one file.")
    flags = {name: _value(text if text[1:] else text[0]) if text else True for name, text in words.items()}
    return [_read(Path(file[0]), None) if file[0] else {}, flags]


def sections(cls: type[Options]) -> Iterator[tuple[str, list[dataclasses.Field[Any]]]]:
    """The fields of `cls` under the title of the class that declares them, the most specific first."""
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for base in cls.__mro__:
        if own := [fields.pop(name) for name in vars(base).get("__annotations__", {}) if name in fields]:
            yield str(base.__doc__).splitlines()[0], own


def choices(cls: type[Options], name: str) -> list[str]:
    """The values that a field takes, if they are few."""
    return _choices(_hints(cls)[name])


def _add_flags(parser: argparse.ArgumentParser, cls: type[Options], defaults: dict[str, Any]) -> list[str]:
    hints, shapes = _hints(cls), {}
    for title, fields in sections(cls):
        group = parser.add_argument_group(title)
        for field in fields:
            shapes[field.name] = shape = _shape(hints[field.name])
            default, one_of = defaults.get(field.name, field.default), choices(cls, field.name)
            text = field.metadata["help"] + (f" One of: {', '.join(one_of)}." if one_of else "")
            text += "" if default is None else f" Default: {default}."
            group.add_argument(f"--{field.name}", help=text.replace("%", "%%"), **shape)
            if "const" in shape:
                off = {"action": "store_const", "const": "false", "help": argparse.SUPPRESS}
                group.add_argument(f"--no_{field.name}", dest=field.name, **off)  # type: ignore[arg-type]
    hidden = {name: shapes[target] for name, target in cls.aliases.items()}
    hidden |= {name: {"nargs": "?", "const": "true"} for name in cls.foreign}
    for name, shape in hidden.items():
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS, **shape)
    return [*shapes, *hidden]


def _shape(hint: Any) -> dict[str, Any]:
    kinds = {get_origin(kind) or kind for kind in (hint, *get_args(hint))}
    if kinds & {list, tuple}:
        return {"nargs": "*" if bool in kinds else "+", "action": "extend", "metavar": "X"}
    if bool in kinds:
        return {"nargs": "?", "const": "true", "metavar": "X" if str in kinds else "BOOL"}
    return {"metavar": "JSON" if dict in kinds else "N" if kinds & {int, float} else "X"}


def _choices(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return [str(value) for value in get_args(hint)]
    return [choice for inner in get_args(hint) for choice in _choices(inner)]


def _with_underscores(word: str) -> str:
    return re.sub(r"^--[a-z][a-z0-9_-]*(?==|$)", lambda match: "--" + match[0][2:].replace("-", "_"), word)


def _value(text: str | list[str]) -> Any:
    if isinstance(text, list):
        return None if text in (["None"], ["null"]) else text or True
    return {"None": None, "null": None, "true": True, "True": True, "false": False, "False": False}.get(text, text)


def _read(path: Path, known: list[str] | None) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise TrunklineError(f"--config {path} cannot be read ({error.strerror}).") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise TrunklineError(f"{where}: not valid YAML ({getattr(error, 'problem', first_line(error))}).") from error
    if not isinstance(values, dict | None):
        raise TrunklineError(f"{path} must hold one option a line, as in 'max_steps: 100'.")
    values = {str(name).replace("-", "_"): value for name, value in (values or {}).items()}
    known = list(values) if known is None else known
    for name in values.keys() - known:
        raise TrunklineError(f"{path}: there is no option {name!r}.{suggest(name, known)}")
    return values


class _Loader(yaml.SafeLoader):
    """Keeps `no` as text, since `save_strategy: no` is no boolean, and refuses an option given twice."""

    def construct_yaml_bool(self, node: Any) -> Any:
        return super().construct_yaml_bool(node) if node.value.lower() in ("true", "false") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_yaml_bool)
