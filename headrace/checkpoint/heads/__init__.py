"""Describes draft heads, which guess tokens from the hidden states of the served model.

`table.py` recognizes a head from its config.json, and each kind of head has a file. The result is a
`ModelConfig` of the head's own layers, whose `head` says what it reads from its target.
"""
