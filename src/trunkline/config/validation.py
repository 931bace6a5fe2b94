"""Converts and checks the value of one field by its type, for configs and for users' own dataclasses."""

import dataclasses
import inspect
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from trunkline._util.redact import masked
from trunkline.config.spelling import Flag
from trunkline.errors import TrunklineError


@cache
def declaring_classes(cls: Any) -> dict[str, Any]:
    """Maps each field that was made by `option` to the nearest class that makes it so.

    A subclass that declares such a field again, as in `beta: float = 0.1`, changes only its default.
    """
    return {
        name: base
        for base in reversed(cls.__mro__)
        for name in inspect.get_annotations(base)
        if isinstance(vars(base).get("__dataclass_fields__", {}).get(name), Flag)
    }


def converted(cls: Any, name: str, value: Any) -> Any:
    """Returns `value` as the type of that field of `cls`, or raises an error that names the field."""
    field, is_option = cls.__dataclass_fields__[name], name in declaring_classes(cls)
    # Scripts use None whatever a field's annotation says, and checking an iterator would use it up.
    if not is_option and (value is None or value is field.default or isinstance(value, Iterator)):
        return value
    try:
        result = _adapter(cls, name).validate_python(value.value if isinstance(value, Enum) and is_option else value)
    except ValidationError as error:
        reasons = dict.fromkeys(problem["msg"].removeprefix("Input ") for problem in error.errors())
        raise TrunklineError(f"{name}={masked(value, name)!r}: {', or '.join(reasons)}.") from None
    _check_choices(field, result)
    return result


def _check_choices(field: dataclasses.Field[Any], value: Any) -> None:
    one_of = field.metadata.get("choices")
    if one_of and not all(one in one_of for one in (value if isinstance(value, list) else [value])):
        raise TrunklineError(f"{field.name}={value!r}: should be one of {', '.join(map(str, one_of))}.")


@cache
def _adapter(cls: Any, name: str) -> TypeAdapter[Any]:
    if name in declaring_classes(cls):
        return _adapter_of(_hints(declaring_classes(cls)[name])[name], allow_inf_nan=False)
    try:
        return _adapter_of(_hints(cls)[name], allow_inf_nan=True)
    except (NameError, PydanticUserError, SchemaError):  # a script may annotate its own field with anything
        return TypeAdapter(Any)


@cache
def _hints(cls: Any) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


@cache
def _adapter_of(hint: Any, *, allow_inf_nan: bool) -> TypeAdapter[Any]:
    config = ConfigDict(allow_inf_nan=allow_inf_nan, coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    return TypeAdapter(hint, config=config)
