"""Builds the callbacks for `report_to`. A tracker's library is imported only when that tracker is requested."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trunkline import errors
from trunkline.errors import TrunklineError, first_line, suggest


def open_trackers(report_to: Sequence[str] | None, export: Callable[[Path], None]) -> list[Any]:
    """Returns a callback for each tracker in `report_to`. `export` saves the model, for trackers that store it."""
    names = [name for name in report_to or () if name != "none"]
    if not names:
        return []
    from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

    from trunkline.sharing.tracker_callbacks import CALLBACKS, guarded

    known = [*INTEGRATION_TO_CALLBACK, "all", "none"]
    for name in names:
        if name not in known:
            raise TrunklineError(f"report_to: there is no tracker {name!r}.{suggest(name.lower(), known)}")
        if name in CALLBACKS:
            errors.require(name, f"report_to={name!r}")
    if "all" in names:
        names = [name for name in names if name != "all"] + get_available_reporting_integrations()
    trackers = []
    for name in dict.fromkeys(names):
        try:
            own = CALLBACKS.get(name)
            trackers.append(own(export) if own else guarded(name, INTEGRATION_TO_CALLBACK[name]))
        except (ValueError, RuntimeError, ImportError) as error:
            raise TrunklineError(f"report_to={name!r} cannot be used ({first_line(error)}).") from error
    return trackers


@contextmanager
def failure_reported(trackers: Sequence[Any]) -> Iterator[None]:
    """Tells the trackers about an exception in the block.

    Callbacks get no event when training fails, so they would leave their run open or mark it as finished.
    """
    try:
        yield
    except BaseException as error:
        for tracker in trackers:
            if hasattr(tracker, "on_failure"):
                tracker.on_failure(error)
        raise
