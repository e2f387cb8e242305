"""Runs each of a server's models, which may be only one, and divides the memory between them."""
