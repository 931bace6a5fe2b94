"""Calling and combining reward functions."""
