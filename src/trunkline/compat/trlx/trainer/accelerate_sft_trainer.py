"""`SFTConfig`, where trlX keeps it."""

from trunkline.compat.trlx.data.method_configs import SFTConfig

__all__ = ["SFTConfig"]
