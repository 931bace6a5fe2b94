"""The parts of the renderer, which inspect chat templates and compute the ids and loss weights of each turn."""
