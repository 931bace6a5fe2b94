"""The public trainer classes, which only assemble parts."""
