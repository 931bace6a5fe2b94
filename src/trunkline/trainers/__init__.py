"""The public trainer classes. They only assemble parts from the other packages."""
