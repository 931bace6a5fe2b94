"""Keeps secrets out of everything that is stored or shown.

A secret is recognised by the name of its option or variable, or by its position in a URL. Its value is then redacted
wherever else it appears, such as in another library's exception.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from itertools import pairwise
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "<hidden>"
# A shorter value is redacted only under its own name, since it may be an ordinary word of a message.
MIN_SECRET_LENGTH = 8
# In a server's reply, a word is redacted if it shares this many consecutive characters with the API key.
KEY_FRAGMENT_LENGTH = 6

_KINDS = r"token|(?:api|access|secret|private|subscription)[_-]?key|password|passwd|secret|credentials?|authorization"
_NAME = re.compile(rf"(?:^|[_.-])(?:{_KINDS}|auth|cookie|headers)$", re.IGNORECASE)
_VOCABULARY = re.compile(r"(?:^|_)(?:bos|eos|pad|unk|sep|cls|mask|start|end|stop|image|per)_token$")
_VARIABLE = re.compile(rf"(?:^|_)(?:{_KINDS}|key)$", re.IGNORECASE)
_USER = re.compile(r"(?<=://)[^\s/]+(?=@)")
_LOGIN = re.compile(r"(?:^|://)[^\s/:]*:([^\s/]+)@")  # in an option, where the scheme may have been forgotten
_QUERY = re.compile(r"(://[^\s?'\"]{1,2000}\?)([^\s'\")]*=[^\s'\")]*[^\s'\").,:])")
_ISSUED = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{0,100}[A-Za-z0-9]{20}[\w-]*)|(?<=Bearer )[\w.~+/=-]{16,}")
_ASSIGNED = re.compile(
    rf"(?<![\w.-])([\w.-]{{0,60}}(?:{_KINDS}))['\"]?\s*[:=]\s*(?:!!\w+\s+)?['\"]?([^\s'\"]+)", re.IGNORECASE
)

_RENAMES = "columns"  # an option whose keys are the user's column names, such as "secret"

_known: set[str] = set()


def redact(value: Any, name: str = "") -> Any:
    """Returns the value of the option `name` in JSON types, with its secrets redacted."""
    remember(value, name)
    return _redact({name: value}, False, cache(_secrets))[name]


def unredacted(value: Any) -> Any:
    """Converts `value` to JSON types as `redact` does, but keeps its secrets.

    Use this for comparisons, because what `redact` hides depends on which secrets are known at the time.
    """
    if isinstance(value, Mapping):
        return {str(key): unredacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [unredacted(item) for item in value]
    return value if value is None or isinstance(value, int | float) else str(value)


def matches_redacted(stored: Any, value: Any) -> bool:
    """Returns whether `stored` equals `value`, apart from any parts of `stored` that were redacted."""
    if isinstance(stored, dict) and isinstance(value, dict):
        return stored.keys() == value.keys() and all(matches_redacted(stored[key], value[key]) for key in value)
    if isinstance(stored, list) and isinstance(value, list):
        return len(stored) == len(value) and all(map(matches_redacted, stored, value))
    if isinstance(stored, str) and HIDDEN in stored and value is not None:
        return bool(re.fullmatch(".*".join(map(re.escape, stored.split(HIDDEN))), str(value), re.DOTALL))
    return bool(stored == value)


def redacted_repr(config: Any) -> str:
    """Returns the repr of a dataclass of options, with its secrets redacted."""
    shown = redact({field.name: getattr(config, field.name) for field in fields(config) if field.repr})
    return f"{type(config).__qualname__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def redact_text(text: str) -> str:
    """Redacts from `text` the known secrets, those in the environment, and anything that looks like a secret."""
    return _redact_text(text, _secrets())


def without_echo(text: str, key: str | None) -> str:
    """Redacts a server's reply, which may repeat all or part of the API `key` that it was sent."""
    key = key or ""
    starts = range(max(len(key) - KEY_FRAGMENT_LENGTH, 0) + 1)
    parts = {key[at : at + KEY_FRAGMENT_LENGTH] for at in starts} - {""}
    return " ".join(HIDDEN if any(part in word for part in parts) else word for word in redact_text(text).split())


def redact_error(error: BaseException) -> None:
    """Redacts secrets in place from `error` and from its causes, since a traceback prints them all."""
    waiting = [error]
    seen = set()
    while waiting:
        current = waiting.pop()
        seen.add(id(current))
        parts = tuple(redact_text(part) if isinstance(part, str) else part for part in current.args)
        with suppress(AttributeError):
            object.__setattr__(current, "args", parts)  # a frozen dataclass refuses setattr
        for name in ("strerror", "filename", "msg", "message", "url"):  # some classes print these instead of args
            if isinstance(text := getattr(current, name, None), str):
                with suppress(AttributeError):
                    object.__setattr__(current, name, redact_text(text))
        linked = (current.__cause__, current.__context__, *current.args)
        waiting += [other for other in linked if isinstance(other, BaseException) and id(other) not in seen]


def remember(value: Any, name: str = "") -> None:
    """Records the secrets in the option `name`, at any depth, so that they are redacted from later messages."""
    if isinstance(value, Mapping) and name == _RENAMES:
        # Column names may have looked like secrets before the option was parsed.
        _known.difference_update(map(str, value.values()))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            remember(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            remember(item, name)
    elif isinstance(value, str):
        _add(form for password in _LOGIN.findall(value) for form in (password, unquote(password)))
        if _is_secret(name):
            _add([value, *value.split()[-1:]])  # as in "Bearer ..."


def remember_text(text: str) -> None:
    """Records the secrets in unparsed options, whose text an error may quote if parsing fails."""
    _add(value.strip("!&*%@`[]{},:") for name, value in _ASSIGNED.findall(text) if _is_secret(name))


def remember_flags(words: list[str]) -> None:
    """Records the secrets among the words of a command line."""
    for flag, word in pairwise(["", *words]):
        remember_text(word)
        remember(word, flag if flag.startswith("--") and not word.startswith("--") else "")


def _is_secret(name: str) -> bool:
    return bool(_NAME.search(name)) and not _VOCABULARY.search(name.lower().replace("-", "_"))


def _add(values: Iterable[str]) -> None:
    _known.update(value.strip() for value in values)


def _secrets() -> list[str]:
    """Returns the values to redact, longest first, since one may contain another.

    The path of a key file is not a secret, and nor is a special token such as `<eos>`.
    """
    given = {os.environ[name].strip() for name in os.environ if _VARIABLE.search(name)}
    values = {value for value in given | _known if len(value) >= MIN_SECRET_LENGTH and value[0] != "<"}
    values -= {value for value in given if os.path.isabs(value) and os.path.exists(value)}
    values |= {in_url(value, errors="replace") for value in values for in_url in (quote, quote_plus)}
    return sorted(values, key=len, reverse=True)


def _redact_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return _ISSUED.sub(HIDDEN, _QUERY.sub(rf"\1{HIDDEN}", _USER.sub(HIDDEN, text)))


def _redact(value: Any, secret: bool, secrets: Callable[[], list[str]], renames: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {
            str(key): _redact(item, secret or (not renames and _is_secret(str(key))), secrets, key == _RENAMES)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redact(item, secret, secrets) for item in value]
    if value is None or isinstance(value, bool) or (isinstance(value, int | float) and not secret):
        return value
    return HIDDEN if secret else _redact_text(value if isinstance(value, str) else str(value), secrets())
