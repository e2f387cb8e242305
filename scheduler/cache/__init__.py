"""The scheduler's bookkeeping for the KV cache and the prefix cache. The worker holds the memory.

`kv_cache.py` is the entry point. It allocates from the one budget of `blocks.py`, whose blocks
`pages.py` places in memory. It finds cached prefixes by the hashes of `prefix.py`, and uses
`snapshots.py` for models with recurrent state. `host.py` keeps evicted blocks in host memory.
"""
