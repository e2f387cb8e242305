"""Constrained decoding in the worker: grammars and thinking budgets become token bitmasks.

`matchers.py` is the entry point, and decides which masks a step waits for. `constraint.py` holds a
request's state, `mask_job.py` computes masks from it, and `slow_masks.py` does so for the requests
that sit out. `compiler.py` compiles grammars with llguidance, and `thinking.py` constrains the
think block that may precede the answer.
"""
