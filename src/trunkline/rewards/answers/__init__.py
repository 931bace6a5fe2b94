"""How `accuracy` finds an answer, reads it and compares it."""
