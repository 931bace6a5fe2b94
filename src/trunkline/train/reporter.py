"""Keeps `report.html` current while a run goes on."""

import time
from pathlib import Path

from trunkline import distributed
from trunkline._util.files import REPORT
from trunkline._util.notices import notice, warn
from trunkline.engine.process import release_freed_memory
from trunkline.errors import first_line
from trunkline.report.page import write_report
from trunkline.report.trouble import FAILED, Trouble

INTERVAL_SECONDS = 60.0  # between refreshes that no save asked for
MAX_SHARE = 0.01  # of the run's time that those may take


class Reporter:
    """The first rank alone writes. A page that cannot be written never stops the run."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / REPORT
        self._troubles: list[Trouble] | None = None  # None while the page is not current
        self._due, self._warned = 0.0, False

    def refresh(self) -> None:
        if distributed.rank():
            return
        start = time.monotonic()
        try:
            self._troubles = write_report([self.path.parent], self.path, is_claimed=lambda folder: True)
        except Exception as error:
            if not self._warned:
                warn(f"Cannot write {self.path} ({first_line(error)}). trunkline report rebuilds it.")
            self._troubles, self._warned = None, True
        release_freed_memory()
        end = time.monotonic()
        self._due = end + max(INTERVAL_SECONDS, (end - start) / MAX_SHARE)

    def refresh_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.refresh()

    def finish(self) -> None:
        """Also names the page, and the trouble that it shows."""
        self.refresh()
        if self._troubles is not None:
            for trouble in (one for one in self._troubles if one.title != FAILED):  # its error follows anyway
                warn(str(trouble))
            notice(f"The report is {self.path}.")
