"""Holds what the client, the frontend and the workers share of a weight update.

`folders.py` checks a folder of new weights, and `groups.py` joins a trainer to the workers. Only
the latter imports torch.
"""
