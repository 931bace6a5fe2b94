"""Exports `SFTConfig` under the module name that it has in trlX."""

from trunkline.compat.trlx.data.method_configs import SFTConfig

__all__ = ["SFTConfig"]
