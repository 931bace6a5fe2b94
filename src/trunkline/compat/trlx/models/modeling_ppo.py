"""Exports `PPOConfig` under the module name that it has in trlX."""

from trunkline.compat.trlx.data.method_configs import PPOConfig

__all__ = ["PPOConfig"]
