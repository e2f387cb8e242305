"""The attention kernels over the paged KV cache, and the RoPE kernel that fills the cache.

Start with `plan.py`, which divides a step's work between `decode.py` and `prefill.py`. In those
kernels BLOCK_M tiles the queries, BLOCK_N tiles the KV positions, and BLOCK_D is the padded head
size. A query is one head of one token. `latent.py` has the inner loop for latent attention.
"""
