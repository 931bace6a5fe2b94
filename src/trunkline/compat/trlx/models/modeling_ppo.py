"""`PPOConfig`, where trlX keeps it."""

from trunkline.compat.trlx.data.method_configs import PPOConfig

__all__ = ["PPOConfig"]
