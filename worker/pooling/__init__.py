"""Serves a pooling model, which turns each prompt into an embedding or scores and samples nothing.

`start.py` builds the `PoolingRunner`, which takes the place of `Runner` in such a worker. Each step
goes through an `EncoderPass` or a `DecoderPass`, and then through the `Pooler`.
"""
