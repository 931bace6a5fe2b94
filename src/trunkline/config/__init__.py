"""Validated options, one file a method. Nothing here imports torch."""
