"""Prefill attention on Hopper GPUs. Start with `kernel.py`; `work.py` divides up its work.

The vision tower's kernel in `encoder/picture.py` uses `softmax.py` too.
"""
