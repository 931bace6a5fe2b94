"""Rows in any known layout as rows in TRL's. Each row is recognised alone, so its neighbours cannot change it."""
