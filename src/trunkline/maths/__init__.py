"""Pure functions: advantages, objectives, normalisers and the statistics that get logged."""
