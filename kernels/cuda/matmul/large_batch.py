"""Multiplies a large batch by a weight matrix, for the batch-invariant backend.

The kernel accumulates in exactly the order of `small_batch.py`, so both give a token the same bits.
cuBLAS promises no order. Tiles are loaded through tensor descriptors (TMA), so the kernel is for
Hopper and later.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels.cuda.launching import gpu, launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul.small_batch import split_k_range
from headrace.kernels.state import Linear

BLOCK_M = tl.constexpr(128)  # tokens per program
BLOCK_K = tl.constexpr(64)  # input features per iteration
# This many tiles of tokens go through the weight together, so that both operands stay in L2.
_GROUP_M = tl.constexpr(16)


def supports(x: Tensor) -> bool:
    """Returns whether the tiles fit this GPU, and `x` is 16-bit and aligned to 16 bytes for TMA."""
    aligned = x.itemsize == 2 and x.shape[1] % 8 == 0 and x.stride(0) % 8 == 0
    return aligned and gpu().has_large_shared_memory


@triton.jit(do_not_specialize=["num_tokens"])
def _large_batch_gemm(
    x,  # a descriptor of [num_tokens, in_features]
    weight,  # a descriptor of [channels, in_features]
    bias,  # [channels], or None
    out,  # [splits, num_tokens, out_features]
    num_tokens,
    in_features,
    out_features,
    GATED: tl.constexpr,  # whether there are 2 * out_features channels: the gate's, then up's
    BLOCK_N: tl.constexpr,  # output features per program
    USE_PDL: tl.constexpr,
):
    """Computes `x @ weight.T + bias`, followed by SwiGLU if GATED.

    The grid is (tiles of tokens * tiles of output features, splits). One program computes a
    [BLOCK_M, BLOCK_N] tile of `out` over its split of the input features.
    """
    group = tl.program_id(0) // (_GROUP_M * tl.cdiv(out_features, BLOCK_N))
    index_in_group = tl.program_id(0)
    index_in_group -= group * _GROUP_M * tl.cdiv(out_features, BLOCK_N)
    group_size = tl.minimum(tl.cdiv(num_tokens, BLOCK_M) - group * _GROUP_M, _GROUP_M)
    m_start = (group * _GROUP_M + index_in_group % group_size) * BLOCK_M
    n_start = index_in_group // group_size * BLOCK_N
    split = tl.program_id(1)
    k_start, k_end = split_k_range(in_features, split, tl.num_programs(1))
    # If the loop might not run, Triton 3.6's ptxas makes each tensor-core instruction wait for the
    # one before. A split that lies past the end reads zeros.
    k_end = tl.maximum(k_end, k_start + 1)
    tl.assume(k_start < k_end)
    wait_for_inputs(USE_PDL)

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(k_start, k_end, BLOCK_K):
        x_tile = x.load([m_start, k])
        acc = tl.dot(x_tile, weight.load([n_start, k]).T, acc)
        if GATED:
            up_acc = tl.dot(x_tile, weight.load([out_features + n_start, k]).T, up_acc)

    column = n_start + tl.arange(0, BLOCK_N)[None, :]
    token = m_start + tl.arange(0, BLOCK_M)[:, None]
    if bias is not None:
        # Only the first split adds the bias.
        acc += tl.load(bias + column, column < tl.where(split == 0, out_features, 0), 0.0).to(
            tl.float32
        )
        if GATED:
            up_bias = tl.load(bias + out_features + column, column < out_features, other=0.0)
            up_acc += up_bias.to(tl.float32)
    if GATED:
        acc = acc * tl.sigmoid(acc) * up_acc
    out_ptrs = out + (split * num_tokens + token).to(tl.int64) * out_features + column
    tl.store(out_ptrs, acc, (token < num_tokens) & (column < out_features))


def _channels_per_program(num_tokens: int, num_channels: int, split_k: int) -> int:
    """Returns 256, which is faster, unless that leaves much of the GPU's last wave empty."""

    def count_waves(channels: int) -> int:
        tiles = triton.cdiv(num_tokens, BLOCK_M.value) * triton.cdiv(num_channels, channels)
        return int(triton.cdiv(tiles * split_k, gpu().num_sms))

    # A wave of the smaller tiles is taken to last 0.6 times as long.
    return 128 if 0.6 * count_waves(128) < count_waves(256) else 256


def matmul(
    x: Tensor, linear: Linear, split_k: int, gated: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """Returns [tokens, out_features], or with split-K the stack of partial sums in float32."""
    num_tokens = len(x)
    num_channels, in_features = linear.weight.shape
    tile_channels = _channels_per_program(num_tokens, num_channels, split_k)
    out_features = num_channels // 2 if gated else num_channels
    block_n = tile_channels // 2 if gated else tile_channels
    out_dtype = torch.float32 if split_k > 1 else dtype
    out = x.new_empty(split_k, num_tokens, out_features, dtype=out_dtype)
    num_tiles = triton.cdiv(num_tokens, BLOCK_M.value) * triton.cdiv(out_features, block_n)
    launch_early(
        _large_batch_gemm, (num_tiles, split_k),
        TensorDescriptor.from_tensor(x, [BLOCK_M.value, BLOCK_K.value]),
        TensorDescriptor.from_tensor(linear.weight, [block_n, BLOCK_K.value]),
        linear.bias, out, num_tokens, in_features, out_features, gated, block_n,
        num_warps=8, num_stages=4 if tile_channels == 256 else 6,
    )  # fmt: skip
    return out.squeeze(0)
