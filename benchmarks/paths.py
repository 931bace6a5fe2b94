"""Records which code paths a run takes, from the calls that it makes, and how much memory it planned for."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from trunkline._util.files import CONFIG
from trunkline.engine import loading
from trunkline.tree.flex import FlexTreeAttention

_COUNTED = {
    "flex": (FlexTreeAttention, "compiled"),
    "captures": (torch.cuda.CUDAGraph, "capture_end"),
    "replays": (torch.cuda.CUDAGraph, "replay"),
}


@dataclass
class Paths:
    calls: Counter[str] = field(default_factory=Counter)  # the calls in _COUNTED that returned
    notices: list[str] = field(default_factory=list)  # all that trunkline told the user
    run_config: dict[str, Any] = field(default_factory=dict)  # TRL writes none
    planned_gb: float | None = None  # the peak of the memory plan, counted as `peak_gb` counts


@contextmanager
def watching(output_dir: Path) -> Iterator[Paths]:
    paths, plans, logger = Paths(), [], logging.getLogger("trunkline")

    def keep(record: logging.LogRecord) -> bool:
        paths.notices.append(record.getMessage())
        return True

    with ExitStack() as stack:
        logger.addFilter(keep)  # with a handler here, the logger would no longer print
        stack.callback(logger.removeFilter, keep)
        for name, (owner, method) in _COUNTED.items():
            stack.enter_context(_after(owner, method, lambda _, name=name: paths.calls.update([name])))
        stack.enter_context(_after(loading, "plan_memory", plans.append))
        yield paths
    if plans:  # on a GPU, the process's own memory is not part of torch's allocations
        hardware = plans[0].hardware
        paths.planned_gb = (plans[0].peak - (hardware.overhead if hardware.kind == "cuda" else 0)) / 1e9
    if (output_dir / CONFIG).exists():
        paths.run_config = json.loads((output_dir / CONFIG).read_text(encoding="utf-8"))


def _after(owner: Any, name: str, tell: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """Returns a context in which `tell` is given the result of each call of the owner's function."""
    original = getattr(owner, name)

    def watched(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        tell(result)
        return result

    return patch.object(owner, name, watched)
