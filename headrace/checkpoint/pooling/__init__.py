"""Describes pooling models, which turn a text into an embedding or into scores for some labels.

`config.py` has the description, and `describe.py` reads it from a model's folder and the flags.
Nothing here imports torch.
"""
