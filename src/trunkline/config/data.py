"""Options for reading data, shared by every trainer and command."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from trunkline.config.options import Count, Keywords, Options, option


@dataclass(kw_only=True)
class DataOptions(Options):
    """Reading data"""

    columns: Keywords = option(None, "Renames columns before the layout is recognised, as {'theirs': 'prompt'}.")
    skip_bad_rows: bool = option(False, "Count and list rows that cannot be used, and go on without them.")
    max_rows: Count | None = option(None, "Read at most this many training rows.")
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = option(0.0, "Hold out this share of the rows to evaluate on.")
