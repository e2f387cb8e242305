"""Everything that the worker does once, before it takes its first step.

`build.py` gives the order of events. `memory.py` sizes the KV cache, `warmup.py` compiles the
kernels and captures the graphs, `default_head.py` decides whether to draft without being asked, and
`cpus.py` counts the cores that a CPU worker may use.
"""
