"""Exports `set_seed` under the module name that it has in trlX."""

from transformers import set_seed

__all__ = ["set_seed"]
