"""Inspects a reward function: its name, the keywords that it accepts, and the marks that built-in rewards carry."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

Function = Callable[..., Any]
RowCheck = Callable[[Mapping[str, Any]], str | None]  # returns why a row can never be scored, or None
F = TypeVar("F", bound=Function)


def marked(
    *, check_row: RowCheck | None = None, details: bool = False, options: Collection[str] = ()
) -> Callable[[F], F]:
    """Returns a decorator that sets the marks which `row_check`, `takes_details` and `options_read` read.

    A class may define the same attributes itself.
    """

    def attach(function: F) -> F:
        marks = {"_check_row": check_row, "_takes_details": details, "_options_read": options}
        vars(function).update({name: mark for name, mark in marks.items() if mark})
        return function

    return attach


def row_check(function: Function) -> RowCheck | None:
    """Returns the function's check for data rows that it can never score, if it has one."""
    return _mark(function, "_check_row")


def takes_details(function: Function) -> bool:
    """Returns whether the function is passed the `Completion` objects, as the keyword `details`."""
    return bool(_mark(function, "_takes_details"))


def options_read(function: Function) -> Collection[str]:
    """Returns the names of the config options that the function was built from."""
    return _mark(function, "_options_read") or ()


def named(name: str, function: Function, /, *args: Any, **keywords: Any) -> Function:
    """Returns a partial of `function` that is logged as `name` and keeps the function's marks."""
    bound = functools.partial(function, *args, **keywords)
    vars(bound).update(vars(function), __name__=name)
    return bound


def names_of(functions: Sequence[Function]) -> list[str]:
    """Returns the name to log for each function. A repeated name gets a suffix, as in "accuracy#2"."""
    seen: Counter[str] = Counter()
    names = []
    for function in functions:
        while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
            function = function.func
        name = getattr(function, "__name__", type(function).__name__)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def accepted(function: Function, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `keywords` that `function` accepts: all if it has `**kwargs`, and otherwise those that it names."""
    parameters = _signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(keywords)
    return {name: value for name, value in keywords.items() if name in parameters}


def cannot_take(function: Function, offered: Sequence[str]) -> str | None:
    """Returns why a call with the `offered` keywords would fail, or None if it would work."""
    try:
        _signature(function).bind(**accepted(function, dict.fromkeys(offered)))
    except TypeError as error:
        return f"{error}. It is offered these keywords: {', '.join(offered)}."
    return None


def _signature(function: Function) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # compiled functions may not have one
        return inspect.signature(lambda **kwargs: None)


def _mark(function: Function, name: str) -> Any:
    while isinstance(function, functools.partial) and not hasattr(function, name):
        function = function.func
    return getattr(function, name, None)
