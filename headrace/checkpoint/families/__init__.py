"""Translates the config.json of each model family that Headrace implements into a `ModelConfig`.

A family's defaults and quirks are in its own file in a subfolder, where `table.py` finds it.
`describe.py` is the way in, and the other files here hold what the families share.
"""
