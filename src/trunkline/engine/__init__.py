"""The public `Engine`, and the parts that it is built from."""
