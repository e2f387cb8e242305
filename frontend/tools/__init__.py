"""Tool calls: what a request offers, and how each family of models writes a call."""
