"""The matmul kernels for 4-bit matrices on Hopper GPUs: for one token, and for a batch.

They are written in Gluon, Triton's lower-level language, and read the layout of `packing.py`.
Triton's interpreter cannot run Gluon, so only a Hopper GPU tests their results.
"""
