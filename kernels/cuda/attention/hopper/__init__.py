"""Prefill attention on Hopper GPUs. Start with `kernel.py`; `work.py` divides up its work."""
