"""A stock transformers model behind the one forward, `Policy`."""
