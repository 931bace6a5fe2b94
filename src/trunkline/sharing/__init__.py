"""Publishes a run outside its folder: to experiment trackers, in a model card and on the Hub."""
