"""Multiplies by matrices in a `GroupFormat`, which stay as small in memory as in their checkpoint.

`packing.py` lays out the weights, `inputs.py` rounds the activations to 16-bit integers, and
`tiles.py` is the inner loop, which multiplies the two as integers. The kernels around that loop are
the ones that every other matrix uses.
"""
