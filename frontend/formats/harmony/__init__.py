"""Harmony, the format of gpt-oss, in which a whole conversation is a series of messages.

    <|start|>ROLE to=RECIPIENT<|channel|>CHANNEL TYPE<|message|>TEXT<|end|>

A reply is several such messages. Its reasoning is on the channel "analysis", and its answer on
"final". A tool call is a message to "functions.NAME", and ends the reply. `calls.py` is the entry
in the table of formats, `prompt.py` writes prompts, and `channels.py` reads replies.
"""
