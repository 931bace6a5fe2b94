"""An option that holds a JSON object, given as a dict, as text or as a file."""

import copy
import json
from pathlib import Path
from typing import Any

from trunkline.errors import TrunklineError


def read_object(name: str, given: dict[str, Any] | str | None) -> dict[str, Any]:
    """The caller may change the result."""
    if not isinstance(given, str):
        return copy.deepcopy(given or {})
    is_text = given.lstrip().startswith(("{", "["))
    where = name if is_text else f"{name} file {given}"

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise TrunklineError(f"{where}: {key} is given twice. Keep one.")
            values[key] = value
        return values

    try:
        values = json.loads(
            given if is_text else Path(given).expanduser().read_bytes(), object_pairs_hook=without_repeats
        )
    except OSError as error:
        raise TrunklineError(f"{where} cannot be read ({error.strerror}).") from error
    except json.JSONDecodeError as error:
        raise TrunklineError(
            f"{where}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
        ) from error
    except UnicodeError as error:
        raise TrunklineError(f"{where} is not UTF-8 text. Save it as UTF-8.") from error
    if not isinstance(values, dict):
        raise TrunklineError(f"{where} must hold one JSON object, in braces.")
    return values
