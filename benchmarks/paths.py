"""Records which paths a run takes, from the calls that it makes and not from what it was set up to do."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from trunkline.files import CONFIG
from trunkline.tree.flex import FlexTreeAttention

_COUNTED = {
    "flex": (FlexTreeAttention, "compiled"),
    "captures": (torch.cuda.CUDAGraph, "capture_end"),
    "replays": (torch.cuda.CUDAGraph, "replay"),
}


@dataclass
class Paths:
    calls: Counter[str] = field(default_factory=Counter)  # those in _COUNTED that returned
    notices: list[str] = field(default_factory=list)  # all that trunkline told the user
    run_config: dict[str, Any] = field(default_factory=dict)  # TRL writes none


@contextmanager
def watching(output_dir: Path) -> Iterator[Paths]:
    paths, logger = Paths(), logging.getLogger("trunkline")

    def keep(record: logging.LogRecord) -> bool:
        paths.notices.append(record.getMessage())
        return True

    with ExitStack() as stack:
        logger.addFilter(keep)  # with a handler here, the logger would no longer print
        stack.callback(logger.removeFilter, keep)
        for name, (owner, method) in _COUNTED.items():
            stack.enter_context(_counting(paths.calls, name, owner, method))
        yield paths
    if (output_dir / CONFIG).exists():
        paths.run_config = json.loads((output_dir / CONFIG).read_text(encoding="utf-8"))


def _counting(calls: Counter[str], name: str, owner: type, method: str) -> AbstractContextManager[Any]:
    original = getattr(owner, method)

    def counted(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        calls[name] += 1
        return result

    return patch.object(owner, method, counted)
