"""`set_seed`, where trlX keeps it."""

from transformers import set_seed

__all__ = ["set_seed"]
