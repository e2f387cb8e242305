"""What the worker keeps on the device for its requests, and how that state gets there.

`arena.py` holds every row's tokens, block tables and sampling parameters, and the host changes it
through `staging.py`. `cache_memory.py` holds the KV blocks and recurrent state, in the shapes of
`kv_cache.py` and the pages of `paging.py`, and `host_cache.py` holds their tier in host memory. The
scheduler can rebuild all of this state by admitting its requests again.
"""
