"""Loads, gathers and saves weights that are split across ranks."""
