"""`file.py:function` on a command line, to the function."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from trunkline.errors import TrunklineError, first_line, suggest


def load_function(spec: str, flag: str) -> Callable[..., Any]:
    """From `file.py:function`, `package.module:function` or `package.module.function`."""
    home, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not home or spec.endswith(".py"):
        raise TrunklineError(f"{flag} {spec}: write it as file.py:function.")
    if home.endswith(".py") and not Path(home).is_file():
        raise TrunklineError(f"{flag} {spec}: there is no file {home}.")
    try:
        module = run_file(Path(home).resolve()) if home.endswith(".py") else _import(home)
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith(Path(home).name)]
        where = f"{home}, line {lines[-1]}," if lines else home
        raise TrunklineError(f"{flag} {spec}: importing {where} raised {first_line(error)}.") from error
    found = getattr(module, name, None)
    if not callable(found):
        names = [own for own, value in vars(module).items() if callable(value)]
        raise TrunklineError(f"{flag} {spec}: {home} has no function {name!r}.{suggest(name, names)}")
    return found() if isinstance(found, type) else found


@cache
def run_file(path: Path) -> ModuleType:
    """Imports the file once. As under `python file.py`, it can import its neighbours."""
    name = path.stem if path.stem not in sys.modules and not path.stem.count(".") else f"_user_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.path.append(str(path.parent))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)
