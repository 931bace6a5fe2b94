"""Samples to packed prefix trees, and attention over them."""
