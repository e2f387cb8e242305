"""Reads a model's JSON files and its vocabulary, with errors that name the file at fault."""
