"""Turns pictures into embeddings, with transformers' vision towers.

`tower.py` loads and runs a tower, and `networks.py` has what differs between the families.
`worker/step/spans.py` puts the embeddings into a step.
"""
