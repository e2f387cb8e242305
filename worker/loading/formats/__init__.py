"""Reads one matrix of a checkpoint, whichever library wrote it. Each file format has a reader.

The names, types and shapes of a module's tensors tell its format, so a checkpoint may mix formats
freely. Its `quantization_config` only supplies what they cannot tell. In the readers' docstrings a
matrix has N output channels, K input features and G groups, and an int32 word holds P codes.
"""
