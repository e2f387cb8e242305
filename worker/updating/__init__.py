"""Replaces a loaded model's weights in place, so that its graphs and recordings stay valid.

An update runs the loaders of start-up again, on other tensors. `sources.py` lists the forms in
which a tensor may come, `refill.py` matches an update's tensors to one part of the model, and
`live_weights.py` updates all the parts. `receiver.py` takes tensors from a trainer's broadcast.
"""
