"""Thousands of tokens' gated product, through Hopper's copy engine.

The product alone is a little slower than cuBLAS's, but its two halves never travel to memory.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels.cuda.launching import gpu, launch_early, wait_for_inputs
from headrace.kernels.state import Linear

TOKENS, OUTPUTS, COLUMNS = tl.constexpr(256), tl.constexpr(64), tl.constexpr(64)
# Programs go through the matrix with this many token tiles at a time, which stay in L2.
BAND = tl.constexpr(16)


def suits(tokens: int, linear: Linear) -> bool:
    """With fewer tokens, a partly filled last wave of tiles loses more than the fusing gains."""
    height, inputs = linear.weight.shape
    aligned = height % 16 == 0 and inputs % 8 == 0 and linear.weight.itemsize == 2
    roomy = gpu().hopper and gpu().shared_bytes > 200_000
    return tokens > 4096 and aligned and roomy and linear.bias is None


@triton.jit(do_not_specialize=["token_tiles"])
def _gated(
    x,  # [tokens, inputs]
    weight,  # [2, outputs, inputs]
    out,  # [tokens, outputs]
    inputs,
    token_tiles,
    EARLY: tl.constexpr,
):
    band_programs = tl.num_programs(0) // token_tiles * BAND
    band, within = tl.program_id(0) // band_programs, tl.program_id(0) % band_programs
    height = tl.minimum(token_tiles - band * BAND, BAND)
    token, output = (band * BAND + within % height) * TOKENS, within // height * OUTPUTS
    wait_for_inputs(EARLY)

    sums = tl.zeros((TOKENS, 2 * OUTPUTS), tl.float32)
    for column in range(0, inputs, COLUMNS):
        weights = weight.load([0, output, column]).reshape(2 * OUTPUTS, COLUMNS)
        sums = tl.dot(x.load([token, column]), weights.T, sums)
    gate, up = tl.split(tl.permute(tl.reshape(sums, (TOKENS, 2, OUTPUTS)), (0, 2, 1)))
    out.store([token, output], (gate * tl.sigmoid(gate) * up).to(out.dtype))


def product(x: Tensor, weight: Tensor) -> Tensor:
    (tokens, inputs), outputs = x.shape, len(weight) // 2
    out, token_tiles = x.new_empty(tokens, outputs), triton.cdiv(tokens, TOKENS.value)
    tiled = (
        TensorDescriptor.from_tensor(tensor, [int(size) for size in tile])
        for tensor, tile in (
            (x, (TOKENS, COLUMNS)),
            (weight.view(2, outputs, inputs), (2, OUTPUTS, COLUMNS)),
            (out, (TOKENS, OUTPUTS)),
        )
    )
    launch_early(
        _gated, (token_tiles * triton.cdiv(outputs, OUTPUTS.value),), *tiled, inputs, token_tiles,
        num_warps=8, num_stages=4 if gpu().hopper else 3,
    )  # fmt: skip
    return out
