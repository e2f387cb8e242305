"""Gives a rank's weights and KV cache back to the system, and takes them again at their addresses.

`sleeper.py` holds the state, `regions.py` the memory, and `cuda_driver.py` the calls to CUDA.
"""
