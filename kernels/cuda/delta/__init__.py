"""The kernels of Gated DeltaNet, the linear attention in hybrid models such as Qwen3.5.

`plan.py` holds the op. It runs `convolution.py`, which produces q, k and v, and then `decode.py`
and `prefill.py`, which advance each row's recurrent state. `heads.py` gives the equations.

Drafts and `--deterministic` go through `scan.py` instead, and `commit.py` keeps accepted drafts.

Mamba-2 has a simpler form of the same recurrence, and runs on the same kernels. Only its prefills
(`mamba_prefill.py`) and its norm (`gated_norm.py`) have their own.
"""
