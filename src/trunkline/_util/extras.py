"""Optional dependencies, each named with its install command when it is missing."""

from importlib.util import find_spec

from trunkline.errors import TrunklineError


def require(extra: str, wanted_by: str) -> None:
    """An extra has the name of the module that it brings. That is looked for, and not imported."""
    if not find_spec(extra):
        raise TrunklineError(f"{wanted_by} needs: pip install 'trunkline[{extra}]'")
