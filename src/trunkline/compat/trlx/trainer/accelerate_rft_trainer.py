"""`RFTConfig`, where trlX keeps it."""

from trunkline.compat.trlx.data.method_configs import RFTConfig

__all__ = ["RFTConfig"]
