"""Converts between text and tokens.

`tokenizer.py` encodes prompts and decodes whole token lists on a background thread, with
`pieces.py` for a prompt that keeps its control tokens apart from its texts.
`detokenizer.py` decodes a reply as it streams, from the tables in `vocabulary.py`, and `stops.py`
finds stop strings in the result.
"""
