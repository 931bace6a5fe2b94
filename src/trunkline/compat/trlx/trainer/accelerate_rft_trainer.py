"""Exports `RFTConfig` under the module name that it has in trlX."""

from trunkline.compat.trlx.data.method_configs import RFTConfig

__all__ = ["RFTConfig"]
