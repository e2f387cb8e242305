"""Norms a token's queries, and its keys, over all of their heads at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.interface import AverageFn
from headrace.kernels.state import Norm


@triton.jit
def _joint_norm(
    qkv,  # [tokens, Q_SIZE + K_SIZE and more]
    q_weight,  # [Q_SIZE]
    k_weight,  # [K_SIZE]
    squares_out,  # [tokens, 2]: takes the mean squares, and nothing is normed; or None
    squares_in,  # [tokens, 2]: the mean squares to norm by; or None to use the token's own
    qkv_stride,
    eps,
    Q_SIZE: tl.constexpr,
    K_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Applies RMSNorm in place. The grid is (tokens, 2), for a token's queries and its keys."""
    token, is_k = tl.program_id(0).to(tl.int64), tl.program_id(1)
    size = tl.where(is_k == 1, K_SIZE, Q_SIZE)
    column = tl.arange(0, PADDED_SIZE)
    mask = column < size
    weight = tl.load(tl.where(is_k == 1, k_weight, q_weight) + column, mask, other=0.0)
    pointers = qkv + token * qkv_stride + is_k * Q_SIZE + column
    wait_for_inputs(USE_PDL)
    x = tl.load(pointers, mask, other=0.0).to(tl.float32)
    mean = tl.sum(x * x) / size if squares_in is None else tl.load(squares_in + 2 * token + is_k)
    if squares_out is None:
        tl.store(pointers, x * tl.rsqrt(mean + eps) * weight.to(tl.float32), mask)
    else:
        tl.store(squares_out + 2 * token + is_k, mean)


def joint_qk_norm(qkv: Tensor, q_norm: Norm, k_norm: Norm, average: AverageFn | None) -> None:
    """Norms the queries and the keys in `qkv` in place. With `average`, that takes two launches."""
    sizes = len(q_norm.weight), len(k_norm.weight)
    # Each thread needs an element of its own, or it might read what another has already normed.
    padded_size = max(triton.next_power_of_2(max(sizes)), 128)

    def run(squares_out: Tensor | None, squares_in: Tensor | None) -> None:
        launch_early(
            _joint_norm, (len(qkv), 2), qkv, q_norm.weight, k_norm.weight, squares_out, squares_in,
            qkv.stride(0), q_norm.eps, *sizes, padded_size,
            num_warps=min(max(padded_size // 512, 4), 16),
        )  # fmt: skip

    if average is None:
        return run(None, None)
    squares = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    run(squares, None)
    run(None, average(squares))
