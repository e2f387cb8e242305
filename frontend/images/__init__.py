"""Turns the images in a chat into the prompt's image tokens and the vision tower's pictures.

`prompts.py` is the entry point. It finds the images with `parts.py`, and has `reader.py` make each
one ready once: `sources.py` gets its file, `decoding.py` decodes that, and `families.py` resizes
the result. `errors.py` says which image a refusal is about.
"""
