"""The base of every config: a dataclass whose fields are validated, documented and never silently ignored."""

import dataclasses
import inspect
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from enum import Enum
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BeforeValidator, Field

from trunkline._util.redact import redact, redacted_repr, remember, unredacted
from trunkline.config.idle import Conditions, RunFacts
from trunkline.config.parsing import Flag, converted, declaring_classes
from trunkline.errors import TrunklineError, suggest

T = TypeVar("T")
_ORIGINAL = "_original"


def from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def none_means(off: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: off if value is None else value)


Rules = dict[str, Callable[[Any, Any], Any]]  # for an option, its value from the config and from what was given
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Keywords = Annotated[dict[str, Any] | None, BeforeValidator(from_json)]
OneOrMore = Annotated[list[T], BeforeValidator(_as_list)]
PathText = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]


def option(default: Any, help: str, *, when: Conditions = (), repr: bool = True) -> Any:
    """Declares an option. One that is set is named as idle in a run where a condition in `when` fails."""
    return Flag(dataclasses.field(default=default, repr=repr, metadata={"help": help}), when)


def option_of(cls: Any, name: str) -> Any:
    """A field with the default, the help and the conditions that it has in `cls`."""
    field = cls.__dataclass_fields__[name]
    return option(field.default, field.metadata["help"], when=field.when)


@dataclasses.dataclass(frozen=True)
class UnsupportedOption:
    """An option of TRL or transformers that has no field here.

    Without a `refusal` it cannot change a result, as `why_idle` says, and any value is accepted and named as idle.
    With one, only `default` and the values that mean "off" are.
    """

    default: Any
    refusal: str | None = None
    why_idle: str = ""
    from_launcher: bool = False  # and so not set by the user

    def accepts(self, value: Any) -> bool:
        return self.refusal is None or means_default(value, self.default)


def means_default(value: Any, default: Any) -> bool:
    """Or means "off". `value` may be text from a command line."""
    if value is None:
        return True
    if isinstance(default, bool):
        return (str(value).lower() not in ("false", "no", "off", "0")) is default
    with suppress(TypeError, ValueError):
        value = float(value)
    return value in (default, 0, "", [], {}) or [value] == default


class _Checked(type):
    """Sorts keywords before the dataclass sees them. As a metaclass, it also serves users' own subclasses."""

    def __init__(cls: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        cls.__repr__ = vars(cls).get("__repr__", redacted_repr)  # before @dataclass writes one that shows secrets
        for table in ("aliases", "refused_values", "_derived"):
            setattr(cls, table, {k: v for base in cls.__mro__[::-1] for k, v in vars(base).get(table, {}).items()})
        declared = {name for base in cls.__mro__ for name in (*vars(base), *inspect.get_annotations(base))}
        cls.aliases = {name: target for name, target in cls.aliases.items() if name not in declared}

    def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and cls.positional not in kwargs:
            kwargs, args = {cls.positional: args[0], **kwargs}, ()
        original = kwargs.get(_ORIGINAL)
        changes = dict(takewhile(lambda item: item[0] != _ORIGINAL, kwargs.items()))
        names = {field.name for field in dataclasses.fields(cls) if field.init}
        own, foreign = {name: value for name, value in changes.items() if name in names}, {}
        is_dump = names <= changes.keys()  # as from HfArgumentParser or asdict, where most values are only defaults
        for name, value in ((name, value) for name, value in changes.items() if name not in names):
            if target := cls.aliases.get(name):
                own |= _under_another_name(name, value, target, None if is_dump else own.get(target))
            elif name in cls.unsupported:
                foreign[name] = value
            else:
                raise TrunklineError(f"{cls.__name__} has no option {name!r}.{suggest(name, cls.names())}")
        given = {cls.aliases.get(name, name): name for name in changes if cls.aliases.get(name, name) in own | foreign}
        if original is not None:
            own = {name: original.as_given(name) for name in names} | own
            foreign = {name: v for name, v in vars(original).items() if cls.is_foreign(name)} | foreign
            given = original._given | given
        config = super().__call__(*args, **own)
        vars(config).update(foreign)
        # What a script's `__post_init__` makes of its own field need not have that field's type.
        remade = {name for name in own.keys() - declaring_classes(cls) if config.as_given(name) is not own[name]}
        config.count_as_set({field: name for field, name in given.items() if field not in remade})
        config.validate()
        if is_dump:
            config.count_as_default([field for field in given if config.is_default(field)])
        return config


def _under_another_name(name: str, value: Any, target: str, other: Any) -> dict[str, Any]:
    if isinstance(value, bool) and isinstance(other, bool):
        return {target: value or other}  # as in transformers, where both names are fields and either turns it on
    if None not in (value, other) and value != other:
        raise TrunklineError(f"{name} is another name for {target}, and they differ. Give one.")
    return {} if value is None else {target: value}


@dataclasses.dataclass(kw_only=True)
class Options(metaclass=_Checked):
    __slots__ = ("__dict__", "__weakref__", "_given")  # so that `vars` holds options alone

    aliases: ClassVar[dict[str, str]] = {}
    unsupported: ClassVar[dict[str, UnsupportedOption]] = {}
    refused_values: ClassVar[dict[str, dict[str, str]]] = {}  # for an option, values that TRL takes, and the reasons
    positional: ClassVar[str] = "output_dir"  # the option that may come first, with no name
    applies_when: ClassVar[Conditions] = ()  # for each option that this very class declares
    _derived: ClassVar[Rules] = {}

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        config = super().__new__(cls)
        config.count_as_set({})
        return config

    @classmethod
    def names(cls) -> list[str]:
        """Every keyword that the constructor knows."""
        return [*(field.name for field in dataclasses.fields(cls)), *cls.aliases, *cls.unsupported]

    @classmethod
    def is_foreign(cls, name: str) -> bool:
        """A script's subclass may declare such a name, and it is then that script's own field."""
        return name in cls.unsupported and name not in cls.__dataclass_fields__

    @classmethod
    def conditions_of(cls, name: str) -> Conditions:
        """Returns all that must hold for the option to act."""
        home = declaring_classes(cls).get(name)
        return (*vars(home).get("applies_when", ()), *home.__dataclass_fields__[name].when) if home else ()

    def __post_init__(self) -> None:
        """Exists for subclasses written for TRL, which call it."""

    def __getattribute__(self, name: str) -> Any:
        given, rule = super().__getattribute__(name), type(self)._derived.get(name)
        return given if rule is None else rule(self, given)

    def __getattr__(self, name: str) -> Any:
        if name in self.aliases:
            return getattr(self, self.aliases[name])
        if name in self.unsupported:
            return self.unsupported[name].default
        raise AttributeError(f"{type(self).__name__} has no option {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        field = self.aliases.get(name, name)
        super().__setattr__(field, value)
        if name != "_given":
            self.count_as_set(self._given | {field: name})

    @property
    def _original(self) -> Self:
        return self

    def as_given(self, name: str) -> Any:
        """Returns what an option holds, before any rule derives its value from others."""
        return vars(self)[name] if name in vars(self) else getattr(self, name)

    def is_default(self, name: str) -> bool:
        """Tells whether the option has the value that it would have if it had been left out."""
        default = self.unsupported[name].default if self.is_foreign(name) else getattr(type(self), name, None)
        default = self._derived[name](self, default) if name in self._derived else default
        return unredacted(getattr(self, name)) in (unredacted(default), [default])

    def is_set(self, name: str) -> bool:
        """Whether the user gave the option, even at its default value."""
        return name in self._given

    def count_as_set(self, names: Mapping[str, str]) -> None:
        """Says which options the user set, each with the user's name for it. A translator sets others besides."""
        self._given = dict(names)

    def count_as_default(self, names: Collection[str]) -> None:
        self.count_as_set({field: name for field, name in self._given.items() if field not in names})

    def why_idle(self, name: str, run: RunFacts) -> str | None:
        if self.is_foreign(name):
            return None if self.unsupported[name].from_launcher else self.unsupported[name].why_idle or None
        return next((one.otherwise for one in self.conditions_of(name) if not one.holds(self, run, name)), None)

    def idle_options(self, run: RunFacts) -> dict[str, str]:
        """Returns the reason for each option that the user set and that cannot act in `run`."""
        reasons = {field: reason for field in self._given if (reason := self.why_idle(field, run))}
        return {self._given[field]: reason for field, reason in reasons.items() if not self._is_left_off(field)}

    def _is_left_off(self, name: str) -> bool:
        """An option that is off by default, and is set to off, asks for nothing."""
        value = self.as_given(name)
        if self.is_foreign(name):  # so it may still be text
            return means_default(value, self.unsupported[name].default) and not self.unsupported[name].default
        return value is None or (not value and getattr(type(self), name, None) in (value, []))

    def validate(self) -> None:
        """Converts and checks every field. Trainers call it again, in case fields were assigned since."""
        remember(vars(self))
        faults = list(self._refusals())
        for name in (field.name for field in dataclasses.fields(self)):
            try:
                self._convert(name)
            except TrunklineError as error:
                if not any(fault.startswith(f"{name}=") for fault in faults):
                    faults.append(str(error))
        remember(vars(self))  # again, since text has become mappings
        known = [*(field.name for field in dataclasses.fields(self)), *self.unsupported]
        for name in vars(self).keys() - known:  # scripts hang values of their own on a config, but not near-misses
            faults += [
                f"There is no option {name!r}. Did you mean {near!r}?"
                for near in get_close_matches(name, known, 1, 0.9)
            ]
        if faults := faults or list(self.conflicts()):
            raise TrunklineError("\n".join(faults))

    def _convert(self, name: str) -> None:
        if name in declaring_classes(type(self)):
            vars(self)[name] = converted(type(self), name, self.as_given(name))
        elif name in self._given:  # a script's plain field, whose objects stay the very ones that it gave
            value = self.as_given(name)
            result = converted(type(self), name, os.fspath(value) if isinstance(value, os.PathLike) else value)
            vars(self)[name] = result if isinstance(value, str | int | float) else value

    def _refusals(self) -> Iterator[str]:
        for name, value in vars(self).items():
            if self.is_foreign(name) and not self.unsupported[name].accepts(value):
                yield f"{name}={redact(value, name)!r} cannot be honoured: {self.unsupported[name].refusal}."
            elif name in self.refused_values:
                for one in (one.value if isinstance(one, Enum) else one for one in _as_list(value) or [value]):
                    if reason := self.refused_values[name].get(str(one)):
                        yield f"{name}={one!r} cannot be honoured: {reason}."

    def conflicts(self) -> Iterator[str]:
        """A message for each set of fields that are valid alone and not together."""
        yield from ()

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with secrets masked."""
        return dict(redact(self.with_secrets()))

    def with_secrets(self) -> dict[str, Any]:
        """The same, to compare and never to store or show."""
        return {field.name: unredacted(getattr(self, field.name)) for field in dataclasses.fields(self)}

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_sanitized_dict(self) -> dict[str, Any]:
        """Scalars only, as trackers want them."""
        return {name: v if isinstance(v, bool | int | float | str) else str(v) for name, v in self.to_dict().items()}


# `dataclasses.replace` reads every field and hands it to the constructor, after the caller's changes. A derived value
# would then count as given. This entry is no field to the rest of `dataclasses`, but `replace` hands it over too, and
# first. So the constructor learns which keywords are changes, and takes the rest from the original as it holds them.
_marker: Any = dataclasses.field()
_marker.name = _ORIGINAL
Options.__dataclass_fields__[_ORIGINAL] = _marker
