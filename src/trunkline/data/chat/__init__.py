"""The parts of the renderer: templates, what they can show, and the ids and weights of each turn."""
