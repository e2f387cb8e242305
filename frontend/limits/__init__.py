"""Keeps one client's request from stalling the event loop, or from filling the frontend's memory.

`sizes.py` refuses a request that is too large to decode, and `body.py` reads one over HTTP.
`budget.py` shares memory among requests, `offload.py` moves their slow work to threads, and
`intake.py` holds one frontend's budgets.
"""
