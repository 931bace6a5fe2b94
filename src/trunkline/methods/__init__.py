"""One short file a method: what to collect, and the loss."""
