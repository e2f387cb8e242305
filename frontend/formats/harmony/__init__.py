"""Harmony, the format of gpt-oss, in which a whole conversation is a series of messages.

    <|start|>ROLE to=RECIPIENT<|channel|>CHANNEL TYPE<|message|>TEXT<|end|>

A reply is several such messages. Its reasoning is on the channel "analysis", and its answer on
"final". A tool call is a message to "functions.NAME", and ends the reply.

`prompt.py` writes prompts, with `typescript.py` for the tools. `planner.py` decides whether a reply
needs a grammar, and `calls.py` has that grammar's rules. `channels.py` reads replies.
"""
