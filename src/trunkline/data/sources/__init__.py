"""Files, folders, Hub names and Python objects as records. Nothing here knows what a row means."""
