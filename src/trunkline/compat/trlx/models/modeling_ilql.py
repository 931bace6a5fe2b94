"""Exports `ILQLConfig` under the module name that it has in trlX."""

from trunkline.compat.trlx.data.method_configs import ILQLConfig

__all__ = ["ILQLConfig"]
