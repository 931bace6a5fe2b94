"""Stops every rank when one fails, and prints the cause, even on a rank that is stuck in a collective operation."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import torch.distributed as dist

from trunkline import distributed
from trunkline._util.notices import printable
from trunkline.errors import TrunklineError, first_line

MEETING_SECONDS = 20  # how long a failed rank waits for the others, so that they can save together
GRACE_SECONDS = 10  # how long the others then have to notice the failure by themselves

_numbers = count()


@contextmanager
def watched() -> Iterator[None]:
    """Watches for failures on other ranks. An error raised inside either reaches every rank or ends their processes."""
    if distributed.world_size() == 1:
        yield
        return
    store: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    key = f"trunkline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_numbers)}/failure"
    left = threading.Event()

    def cause() -> str | None:
        with suppress(RuntimeError):  # the store may have died with rank 0
            return store.get(key).decode() if store.check([key]) else None
        return None

    def watch() -> None:
        while not left.wait(1):
            if (text := cause()) and not left.wait(GRACE_SECONDS):
                print(printable(f"error: {text} Rank {distributed.rank()} stops."), file=sys.stderr, flush=True)
                os._exit(1)

    threading.Thread(target=watch, name="trunkline-watch", daemon=True).start()
    try:
        yield
    except BaseException as error:
        if distributed.lost_contact(error):
            lost = (
                f"Rank {distributed.rank()} lost contact with another, which died or did not come within ddp_timeout."
            )
            resume = "resume_from_checkpoint continues from the last checkpoint."
            raise TrunklineError(cause() or f"{lost} {resume} ({first_line(error)})") from error
        if not distributed.broadcast_error(error, MEETING_SECONDS):
            with suppress(RuntimeError):
                store.set(key, f"Rank {distributed.rank()} failed: {first_line(error).rstrip('.')}.")
        raise
    finally:
        left.set()
