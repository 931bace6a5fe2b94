"""`ILQLConfig`, where trlX keeps it."""

from trunkline.compat.trlx.data.method_configs import ILQLConfig

__all__ = ["ILQLConfig"]
