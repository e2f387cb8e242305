"""Turns a chat into a prompt, and plans how its reply is constrained and parsed.

`template.py` renders the model's chat template, after `messages.py` and `tool_history.py` have put
the conversation into a form that the template takes. `planner.py` works out the grammar, the
thinking budget and the markup of the reply, with `tool_grammar.py` for the tools' grammar.
"""
