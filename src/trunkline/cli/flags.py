"""Turns command lines and YAML files into configs. Every field is a flag, spelt with `_` or `-`.

The spelling is TRL's: `--bf16` and `--bf16 false` both work, and a list is several words. Values stay text
here, and the config converts and checks them.
"""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import yaml

from trunkline._util.notices import notice
from trunkline._util.redact import redact, remember_text
from trunkline.config import parsing
from trunkline.config.options import Options, from_json
from trunkline.config.parsing import converted, declaring_classes, from_text, is_text, shape_of
from trunkline.config.script import DatasetConfig
from trunkline.errors import TrunklineError, first_line, suggest


def read_options(path: Path, hints: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`hints` gives each option's type, so that text stays as it was written."""
    try:
        remember_text((text := path.read_bytes()).decode(errors="replace"))
        values = parsing.load(text, hints or {})
    except OSError as error:
        raise TrunklineError(f"--config {path} cannot be read ({error.strerror}).") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise TrunklineError(f"{where}: not valid YAML ({getattr(error, 'problem', first_line(error))}).") from error
    if not isinstance(values, dict | None):
        raise TrunklineError(f"{path} must hold one option a line, as in 'max_steps: 100'.")
    return {str(name).replace("-", "_"): value for name, value in (values or {}).items()}


def set_environment(variables: Any, path: str | None) -> None:
    """From the key `env` of the file at `path`."""
    if not isinstance(variables, dict | None):
        raise TrunklineError(f"{path}: env must hold one variable a line, as in 'WANDB_PROJECT: mine'.")
    for name, value in (variables or {}).items():
        try:
            os.environ[str(name)] = "" if value is None else str(value)
        except (ValueError, OSError) as error:
            raise TrunklineError(f"{path}: env cannot set a variable {name!r} ({first_line(error)}).") from error


_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TrunklineError(f"{message}. See {self.prog} --help.")


class _LastWins(argparse.Action):
    """As in TRL. Other programs add up a repeated list, so it says what it drops."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if getattr(namespace, self.dest, values) != values:
            notice(f"--{self.dest} is given more than once, and the last counts. For several values, list them in one.")
        setattr(namespace, self.dest, values)


class Flags:
    """The options of `classes`, which are configs or a script's own dataclasses. `about` is for argparse."""

    def __init__(self, classes: Sequence[Any], defaults: dict[str, Any] | None = None, **about: Any) -> None:
        self._classes, self._defaults, self._owners = classes, defaults or {}, _owners(classes)
        self._parser = parser = _Parser(allow_abbrev=False, argument_default=argparse.SUPPRESS, **about)
        parser.add_argument("--config", metavar="FILE", help="A YAML or JSON file of options. Flags override it.")
        for cls in classes:
            names = {name for name, owners in self._owners.items() if owners[0] is cls}
            _add_flags(parser, cls, names, self._defaults)

    def read(self, argv: Sequence[str], *, strict: bool = True) -> tuple[list[Any], list[str], list[str]]:
        """One of each class, then as words what no class takes: of the file, and of the flags."""
        parser, owners = self._parser, self._owners
        known, unknown = parser.parse_known_args([_with_underscores(word) for word in argv])
        if unknown and strict:
            name = unknown[0].partition("=")[0]
            if not name.startswith("-"):
                parser.error(f"{name!r} follows no option that takes it")
            raise TrunklineError(f"{parser.prog} has no option {name}.{suggest(name, (f'--{o}' for o in owners))}")

        path = vars(known).pop("config", None)
        hints = hints_of(self._classes)
        flags = {name: from_text(text, is_text(hints.get(name))) for name, text in vars(known).items()}
        from_file = {} if path is None else read_options(Path(path), hints)
        set_environment(from_file.pop("env", None) if "env" not in owners else None, path)
        others = {name: from_file.pop(name) for name in list(from_file) if name not in owners}
        for name in others if strict else ():
            raise TrunklineError(f"{path}: there is no option {name!r}.{suggest(name, owners)}")
        configs = [_build(cls, self._values(cls, [self._defaults, from_file, flags])) for cls in self._classes]
        for config in (config for config in configs if isinstance(config, Options)):
            config.count_as_default(self._defaults.keys() - from_file.keys() - flags.keys())
        return configs, [word for name, value in others.items() for word in (f"--{name}", str(value))], unknown

    def _values(self, cls: Any, layers: list[dict[str, Any]]) -> dict[str, Any]:
        """A later layer overrides an earlier one, under whichever name either gives an option."""
        values, aliases = dict[str, Any](), getattr(cls, "aliases", {})
        for layer in layers:
            own = {name: value for name, value in layer.items() if cls in self._owners[name]}
            fields = {aliases.get(name, name) for name in own}
            values = {name: value for name, value in values.items() if aliases.get(name, name) not in fields} | own
        return values


def parse(
    argv: Sequence[str],
    command: str,
    summary: str,
    classes: Sequence[type[Options]],
    defaults: dict[str, Any] | None = None,
) -> list[Any]:
    """One config of each class. Flags override `--config`, which overrides `defaults`."""
    return Flags(
        classes,
        defaults,
        prog=f"trunkline {command}",
        usage="%(prog)s [--config FILE] [options]",
        description=summary,
        epilog="Every flag also works with dashes, as in --max-steps.",
    ).read(argv)[0]


def hints_of(classes: Sequence[Any]) -> dict[str, Any]:
    """Returns the type of each name that `classes` take, and that of `env`."""
    hints: dict[str, Any] = {"env": dict[str, str]}
    for name, (cls, *_) in _owners(classes).items():
        hints[name] = _hints(cls).get(getattr(cls, "aliases", {}).get(name, name), Any)
    return hints | ({"datasets": DatasetConfig} if hints.get("datasets") is Any else {})


def given(argv: Sequence[str], hints: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
    """The options in `--config` and then those in the flags, whatever their names, for a command that translates."""
    file, flags = typed(argv, hints)
    return [read_options(Path(file), hints) if file else {}, flags]


def typed(argv: Sequence[str], hints: Mapping[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
    """The file that `--config` names, if any, and the other flags. Of a repeated flag the last counts."""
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
    flags = {
        name: from_text(text if text[1:] else text[0], is_text((hints or {}).get(name))) if text else True
        for name, text in words.items()
    }
    return file[0], flags


def sections(cls: type[Options]) -> Iterator[tuple[str, list[dataclasses.Field[Any]]]]:
    """The fields of `cls` under the title of the class that declares them, the most specific first."""
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for base in cls.__mro__:
        if own := [fields.pop(name) for name in vars(base).get("__annotations__", {}) if name in fields]:
            yield str(base.__doc__).strip().partition("\n")[0].partition("(")[0], own  # a dataclass may write its own


def choices(cls: type[Options], name: str) -> list[str]:
    """The values that a field takes, if they are few."""
    return _choices(_hints(cls)[name])


def _owners(classes: Sequence[Any]) -> dict[str, list[Any]]:
    """The classes that get each name. A script's own field comes first, then ours, then other names for ours."""
    claims: dict[str, list[tuple[int, Any]]] = {}
    for cls in classes:
        fields = [field.name for field in dataclasses.fields(cls) if field.init]
        for name in cls.names() if issubclass(cls, Options) else fields:
            claims.setdefault(name, []).append((2 if name not in fields else int(name in declaring_classes(cls)), cls))
    return {name: [cls for at, cls in some if at == min(at for at, _ in some)] for name, some in claims.items()}


def _add_flags(parser: argparse.ArgumentParser, cls: Any, names: set[str], defaults: dict[str, Any]) -> None:
    """Of the `names`, those that are no field are hidden."""
    hints, aliases = _hints(cls), getattr(cls, "aliases", {})
    for title, fields in sections(cls):
        group = parser.add_argument_group(title)
        for field in (field for field in fields if field.name in names):
            shape = _shape(hints[field.name])
            default, one_of = defaults.get(field.name, field.default), choices(cls, field.name)
            text = field.metadata.get("help", "") + (f" One of: {', '.join(one_of)}." if one_of else "")
            text += "" if default is None or default is dataclasses.MISSING else f" Default: {default}."
            group.add_argument(f"--{field.name}", help=text.replace("%", "%%"), **shape)
            if "const" in shape:
                _add_negation(parser, field.name)
    for name in names - {field.name for field in dataclasses.fields(cls)}:
        default = None if name in aliases else cls.unsupported[name].default
        shape = _shape(hints[aliases[name]] if name in aliases else list if isinstance(default, list) else bool)
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS, **shape)
        if default is True:
            _add_negation(parser, name)


def _add_negation(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(f"--no_{name}", dest=name, action="store_const", const="false", help=argparse.SUPPRESS)


def _shape(hint: Any) -> dict[str, Any]:
    shape = shape_of(hint)
    return shape | ({"action": _LastWins} if shape.get("nargs") in ("*", "+") else {})


def _build(cls: Any, values: dict[str, Any]) -> Any:
    """A script's plain fields are converted first, since its `__post_init__` may read them."""
    for field in (
        field for field in dataclasses.fields(cls) if field.init and field.name not in declaring_classes(cls)
    ):
        if values.get(field.name) is not None:
            values[field.name] = converted(cls, field.name, _parsed(cls, field.name, values[field.name]))
        elif field.default is field.default_factory is dataclasses.MISSING and field.name not in values:
            raise TrunklineError(f"--{field.name} is required.")
    return cls(**values)


def _parsed(cls: Any, name: str, value: Any) -> Any:
    if shape_of(_hints(cls)[name])["metavar"] != "JSON" or not str(value).startswith("{"):
        return value
    try:
        return from_json(value)
    except ValueError as error:
        raise TrunklineError(f"{name}={redact(value, name)!r}: {first_line(error)}.") from None


def _choices(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return [str(value) for value in get_args(hint)]
    return [choice for inner in get_args(hint) for choice in _choices(inner)]


def _with_underscores(word: str) -> str:
    return re.sub(r"^--[a-z][a-z0-9_-]*(?==|$)", lambda match: "--" + match[0][2:].replace("-", "_"), word)
