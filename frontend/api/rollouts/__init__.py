"""The routes on which trainers generate from token ids, and ask what the server is like."""
