"""Turns pictures into embeddings, with transformers' vision towers.

`tower.py` loads and runs a tower, and `networks.py` has what differs between the families.
`resizing.py` brings a picture to its exact size, if the frontend has left that to the worker.
`worker/step/spans.py` puts the embeddings into a step.
"""
