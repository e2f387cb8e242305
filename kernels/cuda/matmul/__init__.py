"""The matmul kernels: for one token, a small batch, a large batch and experts.

Weights are [out_features, in_features], and a "channel" is one output channel of a weight. In these
kernels BLOCK_M tiles the tokens, BLOCK_N the channels and BLOCK_K the input features.
"""
