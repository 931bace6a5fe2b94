"""Converts rows in any known layout to TRL's layouts. Each row is recognised independently of the others."""
