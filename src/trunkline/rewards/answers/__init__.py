"""Finds, parses and compares answers for the `accuracy` reward. The *gold* answer is the one in the data."""
