"""The YAML or JSON file that `--config` names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from trunkline._util.redact import remember_text
from trunkline.config import yaml_text
from trunkline.errors import TrunklineError, first_line


def read_options(path: Path, hints: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`hints` gives each option's type, so that text stays as it was written."""
    try:
        remember_text((text := path.read_bytes()).decode(errors="replace"))
        values = yaml_text.load(text, hints or {})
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
