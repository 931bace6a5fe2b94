"""The base of each section of a trlX config: a mutable dataclass that refuses what it does not know."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from difflib import get_close_matches
from typing import Any, TypeVar

from trunkline._util.notices import warn
from trunkline._util.redact import masked_repr
from trunkline.errors import TrunklineError, suggest

S = TypeVar("S", bound="Section")

# Fields of trlX's earlier releases, and what to do about each.
_RETIRED = {"delta_kwargs": "Use peft_config.", "orchestrator": "Leave it out.", "trackers": "Use tracker."}


class _Checked(type):
    def __init__(cls: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        cls.__repr__ = vars(cls).get("__repr__", masked_repr)  # before @dataclass writes one that shows secrets

    def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        known = fields(cls)
        if unknown := kwargs.keys() - {field.name for field in known}:
            raise _unknown(cls, min(unknown))
        required = [f.name for f in known[len(args) :] if f.default is MISSING and f.default_factory is MISSING]
        if missing := [name for name in required if name not in kwargs]:
            raise TrunklineError(f"{cls.__name__} needs {', '.join(missing)}.")
        return super().__call__(*args, **kwargs)


@dataclass
class Section(metaclass=_Checked):
    @classmethod
    def from_dict(cls: type[S], config: Mapping[str, Any]) -> S:
        return cls(**_copied(config))

    def to_dict(self) -> dict[str, Any]:
        return {field.name: _copied(getattr(self, field.name)) for field in fields(self)}


def check_assigned(section: Section) -> None:
    """Programs hang values of their own on a config, but a near-miss of a field is a mistake."""
    names = [field.name for field in fields(section)]
    for name in sorted(vars(section).keys() - set(names)):
        if name in _RETIRED or get_close_matches(name, names, 1, 0.85):
            raise _unknown(type(section), name)
        warn(f"{name!r} is no field of {type(section).__name__}, so training does not read it.")


def _copied(value: Any) -> Any:
    """New dicts and lists around the same leaves, which may be models."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


def _unknown(cls: Any, name: str) -> TrunklineError:
    advice = f" {_RETIRED[name]}" if name in _RETIRED else suggest(name, [field.name for field in fields(cls)])
    return TrunklineError(f"{cls.__name__} has no field {name!r}.{advice}")
