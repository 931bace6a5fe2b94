"""Weights that are split across ranks: loading, gathering and saving them."""
