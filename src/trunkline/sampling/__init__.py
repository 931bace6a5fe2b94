"""The samplers: the built-in one on the tree, the padded fallback, and vLLM."""
