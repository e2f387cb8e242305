"""Gates a Mamba-2 layer's output, and norms it in groups of channels.

A group spans several heads, each of which the recurrence computes in a program of its own, so this
cannot be fused into those kernels as a Gated DeltaNet's norm is.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.state import Norm


@triton.jit
def _gated_norm(
    x,  # [tokens, groups, GROUP_SIZE]: replaced by the result
    gates,  # [tokens, groups * GROUP_SIZE], with gate_stride between tokens
    weight,  # [groups, GROUP_SIZE]
    variances,  # [tokens, groups], output; or None
    eps,
    gate_stride,
    GROUP_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Computes `rms_norm(x * silu(gates))`. The grid is (tokens, groups)."""
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index, column = token * tl.num_programs(1) + group, tl.arange(0, PADDED_SIZE)
    x_ptrs, mask = x + index * GROUP_SIZE + column, column < GROUP_SIZE
    norm_weight = tl.load(weight + group * GROUP_SIZE + column, mask, other=0.0)
    wait_for_inputs(USE_PDL)
    gate_ptrs = gates + token * gate_stride + group * GROUP_SIZE + column
    gate = tl.load(gate_ptrs, mask, other=0.0).to(tl.float32)
    gated = tl.load(x_ptrs, mask, other=0.0) * gate * tl.sigmoid(gate)
    variance = tl.sum(gated * gated) / GROUP_SIZE + eps
    tl.store(x_ptrs, gated * tl.rsqrt(variance) * norm_weight, mask)
    if variances is not None:
        tl.store(variances + index, variance)


def gated_norm(
    x: Tensor, gates: Tensor, norm: Norm, groups: int, variances: Tensor | None = None
) -> Tensor:
    """Replaces `x` by the RMSNorm of each group of `x * silu(gates)`, and returns it."""
    group_size = x.shape[1] // groups
    padded_size = triton.next_power_of_2(group_size)
    launch_early(
        _gated_norm, (len(x), groups), x, gates, norm.weight, variances, norm.eps, gates.stride(0),
        group_size, padded_size, num_warps=min(max(padded_size // 512, 1), 16),
    )  # fmt: skip
    return x
