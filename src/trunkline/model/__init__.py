"""Loads, runs and saves stock transformers models. All forward passes go through `Policy`."""
