"""Draft heads: small networks that guess the next tokens from the target's hidden states.

`head.py` is the base of every head, `drafter.py` runs a head between the target's steps, and
`table.py` lists the heads, each of which has a file.
"""
