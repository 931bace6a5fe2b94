"""Samplers: the built-in engine and the padded fallback."""
