"""Turns prompts into scored groups of completions, with any tools and environments."""
