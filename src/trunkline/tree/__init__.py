"""Packs samples into prefix trees, so that shared tokens are computed once, and runs attention over those trees."""
