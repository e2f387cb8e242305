"""RMSNorm and the linear layers' ops, which choose a matmul kernel by the size of the batch.

One token goes to `matmul/matvec.py` or `matmul/fp8_matvec.py`, up to 128 tokens to
`matmul/small_batch.py`, and more to cuBLAS. A matrix in a `GroupFormat` goes to
`matmul/packed_gemm.py`, or on Hopper, if it has 4 bits, to `matmul/hopper/`. `linear` may return
split-K partial sums, [splits, tokens, out_features], and leave it to the next norm to add them up.
That saves a kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul import fp8, packed_gemm, small_batch
from headrace.kernels.cuda.matmul.fp8_matvec import fp8_matvec
from headrace.kernels.cuda.matmul.hopper.packed_matvec import fuses_norm, packed_matvec
from headrace.kernels.cuda.matmul.hopper.tiles import suits_hopper
from headrace.kernels.cuda.matmul.matvec import matvec
from headrace.kernels.cuda.pointwise import copy_sum
from headrace.kernels.interface import LoraFn
from headrace.kernels.state import Linear, Norm

# A router is so small that a few tokens are done soonest if each reads it from L2 by itself.
_MAX_MATVEC_READS = 1 << 23


@triton.jit
def _add_rms_norm(
    x,  # [SPLIT_K, tokens, HIDDEN_SIZE]: a matmul's result, or its partial sums
    residual,  # [tokens, HIDDEN_SIZE]: replaced by the sum; or None
    weight,  # [HIDDEN_SIZE]: the norm's weight
    out,  # [tokens, HIDDEN_SIZE]
    quantized,  # the fields of an `fp8.Quantized` that takes the result too; or None
    eps,
    NUM_TERMS: tl.constexpr,  # This and the next describe `quantized`; see `fp8.store_quantized`.
    BLOCKWISE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Adds `x` to the residual, and writes the sum's RMSNorm. Each program takes one token."""
    column = tl.arange(0, PADDED_SIZE)
    mask = column < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + column
    norm_weight = tl.load(weight + column, mask, other=0.0).to(tl.float32)
    wait_for_inputs(USE_PDL, WAIT_FIRST=quantized is not None)  # as in `fp8._quantize`
    total = tl.zeros((PADDED_SIZE,), tl.float32)
    if residual is not None:
        total = tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    for split in tl.static_range(SPLIT_K):
        total += tl.load(x + split * tl.num_programs(0) * HIDDEN_SIZE + offsets, mask, other=0.0)
    # The norm sees the sum as the residual stores it, rounded to the model's type.
    total = total.to(out.dtype.element_ty)
    upcast = total.to(tl.float32)
    inv_rms = tl.rsqrt(tl.sum(upcast * upcast) / HIDDEN_SIZE + eps)
    if residual is not None:
        tl.store(residual + offsets, total, mask)
    normed = upcast * inv_rms * norm_weight
    tl.store(out + offsets, normed, mask)
    if quantized is not None:
        fp8.store_quantized(normed, quantized[0], quantized[1], HIDDEN_SIZE, NUM_TERMS, BLOCKWISE)


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    out: Tensor,
    quantized: fp8.Quantized | None = None,
) -> Tensor:
    """Adds `x` to `residual` in place, writes the sum's RMSNorm to `out`, and returns the sum."""
    num_tokens, hidden_size = out.shape
    split_k = len(x) if x.ndim == 3 else 1
    padded_size = triton.next_power_of_2(hidden_size)
    fp8_format = (quantized.values.shape[1], len(quantized.scales) > 1) if quantized else (0, False)
    launch_early(
        _add_rms_norm, (num_tokens,), x, residual, norm.weight, out, quantized and (*quantized,),
        norm.eps, *fp8_format, split_k, hidden_size, padded_size,
        num_warps=min(max(padded_size // 512, 4), 16),
    )  # fmt: skip
    return x if residual is None else residual


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Returns the RMSNorm of `x` in a new tensor."""
    out = x.new_empty(x.shape[-2:], dtype=norm.dtype)
    add_rms_norm(x, None, norm, out)
    return out


def normed_sum(
    x: Tensor, residual: Tensor | None, norm: Norm, quantized: fp8.Quantized | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the RMSNorm of `x + residual`, and that sum. Both inputs may be overwritten."""
    in_place = residual is not None and x.ndim == 2
    normed = x if in_place else x.new_empty(x.shape[-2:], dtype=norm.dtype)
    return normed, add_rms_norm(x, residual, norm, normed, quantized)


@triton.jit
def _silu_and_mul(
    gate_up,  # [tokens, 2 * WIDTH]: the gate half, then the up half
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,  # columns per program
    USE_PDL: tl.constexpr,
):
    """Replaces the gate half by `silu(gate) * up`. The grid is (tokens * tiles of columns,)."""
    tiles_per_token = (WIDTH + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // tiles_per_token).to(tl.int64)
    column = tl.program_id(0) % tiles_per_token * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = column < WIDTH
    wait_for_inputs(USE_PDL)
    gate = tl.load(gate_up + 2 * token * WIDTH + column, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + column, mask, other=0.0).to(tl.float32)
    tl.store(gate_up + 2 * token * WIDTH + column, gate * tl.sigmoid(gate) * up, mask)


def _choose_tiling(
    num_tokens: int, dtype: torch.dtype, linear: Linear, allow_split_k: bool = False
) -> small_batch.Tiling | None:
    """Returns tiles for the small-batch kernel, or None for cuBLAS."""
    if linear.scales is None:
        return small_batch.choose_tiling(num_tokens, linear.weight, allow_split_k)
    if num_tokens > small_batch.MAX_TOKENS and fp8.suits_cublas(num_tokens, dtype, linear):
        return None
    num_terms = fp8.choose_num_terms(num_tokens, linear.weight)
    split_k = None if allow_split_k else 1
    return small_batch.choose_fp8_tiling(num_tokens, num_terms, linear.weight, split_k)


def _allocate_fp8(
    x: Tensor, linear: Linear, tiling: small_batch.Tiling | None
) -> fp8.Quantized | None:
    """Returns room for the matmul's input in FP8, or None if the weight is not quantized."""
    if linear.scales is None:
        return None
    num_blocks = 1 if tiling else linear.scales.shape[1]
    return fp8.allocate(x, fp8.choose_num_terms(x.shape[-2], linear.weight), num_blocks)


def _matmul(
    x: Tensor,
    quantized: fp8.Quantized | None,
    linear: Linear,
    tiling: small_batch.Tiling | None,
    apply_lora: LoraFn | None = None,
    gated: bool = False,
    allow_split_k: bool = False,
) -> Tensor:
    """Multiplies with the small-batch kernel or cuBLAS, then applies adapters and SwiGLU."""
    if tiling:
        return small_batch.matmul_with_lora(x, linear, tiling, apply_lora, gated, quantized)
    few_tokens_long_k = len(x) <= 384 and x.shape[1] >= 8192 and x.shape[1] % 16 == 0
    if quantized:
        out = fp8.cublas_matmul(quantized, linear)[: len(x)]
    elif allow_split_k and few_tokens_long_k and linear.bias is None:
        # cuBLAS would fill the GPU with small tiles here. Splitting K in two, as a batched matmul,
        # gives it enough large ones.
        x_halves = x.unflatten(1, (2, -1)).transpose(0, 1)
        weight_halves = linear.weight.unflatten(1, (2, -1)).transpose(0, 1)
        out = torch.bmm(x_halves, weight_halves.mT)
    else:
        out = functional.linear(x, linear.weight, linear.bias)
    return _finish(x, out, linear, apply_lora, gated)


def _packed_matmul(
    x: Tensor,
    linear: Linear,
    apply_lora: LoraFn | None = None,
    gated: bool = False,
    allow_partial_sums: bool = False,
) -> Tensor:
    """Does the work of `_matmul` for a matrix in a `GroupFormat`."""
    if len(x) == 1 and suits_hopper(linear):
        out, _ = packed_matvec(x, linear, ("silu",) if gated and not apply_lora else None)
        return apply_lora(x, out, linear, gated) if apply_lora else out
    if len(x) > packed_gemm.max_tokens(linear):
        weight = packed_gemm.dequantize(linear, x.dtype)
        out = functional.linear(packed_gemm.in_order(x, linear), weight, linear.bias)
        return _finish(x, out, linear, apply_lora, gated)
    tiling = packed_gemm.choose_tiling(len(x), linear, allow_split_k=not gated)
    out = packed_gemm.matmul_with_lora(x, linear, tiling, apply_lora, gated)
    if allow_partial_sums or out.ndim == 2:
        return out
    # This kernel gains so much from split-K that it pays to add up the splits in another one.
    total = x.new_empty(out.shape[1:])
    copy_sum(out, None, total)
    return total


def _finish(
    x: Tensor, out: Tensor, linear: Linear, apply_lora: LoraFn | None, gated: bool
) -> Tensor:
    """Applies adapters and SwiGLU to the result of cuBLAS."""
    if apply_lora:
        return apply_lora(x, out, linear, gated)
    if not gated:
        return out
    width = out.shape[1] // 2
    launch_early(_silu_and_mul, (len(x) * triton.cdiv(width, 2048),), out, width, BLOCK_N=2048)
    return out[:, :width]


def _matvec(x: Tensor, linear: Linear) -> Tensor:
    """Multiplies one token, with the kernel for the weight's format."""
    return matvec(x, linear)[0] if linear.scales is None else fp8_matvec(x, linear)


def linear(x: Tensor, linear: Linear, apply_lora: LoraFn | None = None) -> Tensor:
    """Multiplies by `linear`. The result may be partial sums, [splits, tokens, out_features]."""
    if linear.grouped:
        return _packed_matmul(x, linear, apply_lora, allow_partial_sums=True)
    if len(x) == 1 and not apply_lora:
        return _matvec(x, linear)
    tiling = _choose_tiling(len(x), x.dtype, linear, allow_split_k=True)
    if quantized := _allocate_fp8(x, linear, tiling):
        fp8.quantize(x, quantized)
    return _matmul(x, quantized, linear, tiling, apply_lora, allow_split_k=True)


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    linear: Linear,
    apply_lora: LoraFn | None = None,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    """Adds the residual, normalizes and multiplies. Returns the result and the new residual."""
    alone = x.shape[-2] == 1 and not apply_lora
    if alone and suits_hopper(linear) and fuses_norm(norm, linear):
        return packed_matvec(x, linear, ("silu",) if gated else None, norm, residual)
    if alone and not linear.grouped:
        if linear.scales is None:
            return matvec(x, linear, norm, residual, gated)
        normed, residual = normed_sum(x, residual, norm)
        return fp8_matvec(normed, linear, gated), residual
    out, _, residual = _norm_matmul(x, residual, norm, linear, apply_lora, gated)
    return out, residual


def _norm_matmul(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    linear: Linear,
    apply_lora: LoraFn | None,
    gated: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs `norm_linear` as two kernels. Returns the result, its input and the new residual."""
    if linear.grouped:
        normed, residual = normed_sum(x, residual, norm)
        return _packed_matmul(normed, linear, apply_lora, gated), normed, residual
    tiling = _choose_tiling(x.shape[-2], norm.dtype, linear)
    quantized = _allocate_fp8(x, linear, tiling)
    normed, residual = normed_sum(x, residual, norm, quantized)
    return _matmul(normed, quantized, linear, tiling, apply_lora, gated), normed, residual


def norm_linear_pair(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    linear: Linear,
    small: Linear,
    apply_lora: LoraFn | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs `norm_linear`, and hides the matmul of the same input with `small` behind it."""
    num_tokens = x.shape[-2]
    if apply_lora:  # The adapters' kernels take the place behind the large matmul.
        out, normed, residual = _norm_matmul(x, residual, norm, linear, apply_lora)
        return out, apply_lora(normed, logits(normed, small), small, False), residual
    if x.shape[:-1] == (1,) and linear.scales is None and not (linear.grouped or small.grouped):
        small_out = x.new_empty(1, len(small.weight), dtype=torch.float32)
        out, residual = matvec(x, linear, norm, residual, second=(small, small_out))
        return out, small_out, residual
    if num_tokens == 1 or linear.grouped:
        normed, residual = normed_sum(x, residual, norm)
        small_out = logits(normed, small)  # The large matrix starts to load while this runs.
        multiply = _packed_matmul if linear.grouped else _matvec
        return multiply(normed, linear), small_out, residual
    tiling = _choose_tiling(num_tokens, norm.dtype, linear)
    quantized = _allocate_fp8(x, linear, tiling)
    normed, residual = normed_sum(x, residual, norm, quantized)
    small_tiling = small_batch.choose_tiling(num_tokens, small.weight, allow_split_k=False)
    if small.grouped or not (tiling and small_tiling):
        return _matmul(normed, quantized, linear, tiling), logits(normed, small), residual
    outs = small_batch.matmul_pair(normed, quantized, (linear, tiling), (small, small_tiling))
    return *outs, residual


def norm_gated_linear(
    x: Tensor, residual: Tensor | None, norm: Norm, linear: Linear, apply_lora: LoraFn | None = None
) -> tuple[Tensor, Tensor]:
    """Runs `norm_linear`, then SwiGLU: SiLU of the result's first half times its second half."""
    return norm_linear(x, residual, norm, linear, apply_lora, gated=True)


def fp8_logits(hidden: Tensor, head: Linear) -> Tensor:
    """Multiplies by a draft head's LM head in FP8. The result need not be batch-invariant."""
    if len(hidden) == 1:
        return fp8_matvec(hidden, head, dtype=torch.float32)
    num_terms = fp8.choose_num_terms(len(hidden), head.weight)
    tiling = small_batch.choose_fp8_tiling(len(hidden), num_terms, head.weight, split_k=1)
    quantized = fp8.quantize(hidden, fp8.allocate(hidden, num_terms))
    return small_batch.matmul(hidden, head, tiling, dtype=torch.float32, quantized=quantized)


def logits(hidden: Tensor, head: Linear) -> Tensor:
    """Multiplies by the LM head or a router, and returns float32."""
    if len(hidden) == 1 and suits_hopper(head):
        return packed_matvec(hidden, head, dtype=torch.float32)[0]
    if head.grouped:
        packed_tiling = packed_gemm.choose_tiling(len(hidden), head)
        return packed_gemm.matmul(hidden, head, packed_tiling, dtype=torch.float32)
    if head.scales is not None:
        return fp8_logits(hidden, head)
    reads = triton.next_power_of_2(len(hidden)) * head.weight.numel()
    if len(hidden) == 1 or (reads <= _MAX_MATVEC_READS and hidden.is_contiguous()):
        return matvec(hidden, head, dtype=torch.float32)[0]
    if tiling := small_batch.choose_tiling(len(hidden), head.weight, allow_split_k=False):
        return small_batch.matmul(hidden, head, tiling, dtype=torch.float32)
    if hidden.is_cuda and hidden.dtype != torch.float32:
        return torch.mm(hidden, head.weight.T, out_dtype=torch.float32)
    return (hidden @ head.weight.T).float()
