"""Device memory that is held only to save time, and is given up before anything else when memory runs out."""

from typing import Protocol
from weakref import WeakSet


class Holder(Protocol):
    def release(self) -> bool:
        """Frees the memory, holds none from now on, and returns whether there was any."""


holders: WeakSet[Holder] = WeakSet()


def release_spare() -> bool:
    """Returns whether any memory was freed, in which case the work that failed is worth repeating as it is."""
    freed = [holder.release() for holder in holders]
    return any(freed)
