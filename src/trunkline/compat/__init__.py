"""The interfaces of other libraries, translated to trunkline. Only the names in a module's `__all__` are public."""

__all__ = ["swift", "trlx"]
