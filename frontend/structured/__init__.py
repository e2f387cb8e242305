"""Turns a request's structured output (a JSON schema, regex, choice or grammar) into a grammar.

`grammar.py` is the entry point, and `schema_rules.py` is the one for a tool's parameters. The other
`schema*.py` modules rewrite a JSON schema into one that llguidance enforces in full, and
`compile_check.py` test-compiles the result. All of that runs in the processes of `helpers.py`. The
worker enforces the grammar, in `worker/grammar/`.
"""
