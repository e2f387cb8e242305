"""The kernels of Gated DeltaNet, the linear attention in hybrid models such as Qwen3.5.

`plan.py` holds the op. It runs `convolution.py`, which produces q, k and v, and then `decode.py`
and `prefill.py`, which advance each row's recurrent state. `heads.py` gives the equations.

Drafts and `--deterministic` go through `scan.py` instead, and `commit.py` keeps accepted drafts.
"""
