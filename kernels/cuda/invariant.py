"""The batch-invariant Triton backend, which `--deterministic` selects.

A token's result has the same bits whatever else is in its step. Tensor cores accumulate along the
reduced dimension in one order whatever the tile, so tile sizes may follow the batch size. Where a
reduction is split may not: split-K depends on the weight's shape alone, and attention is never
split. Decodes and prefills both run the prefill kernel, over KV tiles at fixed positions. A
Gated DeltaNet or Mamba-2 layer takes every token through one recurrence, in order. For an FP8
weight, activations are always quantized as in a large batch, with one scale for each token.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.cuda.attention import latent, prefill
from headrace.kernels.cuda.attention.plan import WHOLE_CONTEXT, count_work
from headrace.kernels.cuda.delta.plan import plan_invariant_delta
from headrace.kernels.cuda.encoder.layers import activate
from headrace.kernels.cuda.launching import gpu
from headrace.kernels.cuda.layers import fp8_logits, normed_sum
from headrace.kernels.cuda.lora import linear as lora
from headrace.kernels.cuda.matmul import experts, fp8, large_batch, packed_gemm, small_batch
from headrace.kernels.interface import AttentionFn, LoraFn
from headrace.kernels.state import Batch, EncoderActivation, LayerCache, Linear, Norm

_MAX_SPLIT_K = 4
_FEW_CHANNELS = 256  # With no more than this, large tiles would leave most of the GPU idle.

attend_one_latent = attend_one_token = None
plan_delta = plan_invariant_delta
plan_experts = partial(experts.plan_experts, invariant=True)
plan_lora = partial(lora.plan_lora, invariant=True)


def __getattr__(name: str) -> Any:
    """Takes every other op from the usual backend. Those work token by token already."""
    return getattr(cuda, name)


def _choose_tiling(x: Tensor, linear: Linear, split_k: int) -> small_batch.Tiling | None:
    """Returns tiles for the small-batch kernel, or None to use the large-batch kernel."""
    weight = linear.weight
    if linear.scales is not None:
        fp8_tiling = small_batch.choose_fp8_tiling(
            len(x), fp8.fewest_terms(weight), weight, split_k
        )
        # Splits start at multiples of `block_k`, which must not move them.
        if split_k > 1 and triton.cdiv(x.shape[1], split_k * 128) * 128 % fp8_tiling.block_k:
            return replace(fp8_tiling, block_k=128)
        return fp8_tiling
    if tiling := small_batch.choose_tiling(len(x), weight, allow_split_k=split_k > 1):
        return replace(tiling, split_k=split_k)
    if len(weight) <= _FEW_CHANNELS and x.itemsize == 2:
        return small_batch.Tiling(32, 64, 128, split_k, 4)
    if large_batch.supports(x):
        return None
    return small_batch.Tiling(64, 64, 128 // x.itemsize, split_k, 3)


def _allocate_fp8(x: Tensor, linear: Linear) -> fp8.Quantized | None:
    """Returns room for the matmul's input in FP8, or None if the weight is not in FP8."""
    if linear.grouped or linear.scales is None:
        return None
    return fp8.allocate(x, fp8.fewest_terms(linear.weight))


def _matmul(
    x: Tensor,
    quantized: fp8.Quantized | None,
    linear: Linear,
    split_k: int,
    apply_lora: LoraFn | None,
    gated: bool,
) -> Tensor:
    """Multiplies by `linear` in exactly `split_k` splits, with the kernel that suits the batch."""
    if linear.grouped:
        packed_tiling = packed_gemm.choose_tiling(len(x), linear, invariant=True)
        packed_tiling = replace(packed_tiling, split_k=split_k)
        return packed_gemm.matmul_with_lora(x, linear, packed_tiling, apply_lora, gated)
    if tiling := _choose_tiling(x, linear, split_k):
        return small_batch.matmul_with_lora(x, linear, tiling, apply_lora, gated, quantized)
    out = large_batch.matmul(x, linear, split_k, gated and not apply_lora)
    return apply_lora(x, out, linear, gated) if apply_lora else out


def linear(x: Tensor, linear: Linear, apply_lora: LoraFn | None = None) -> Tensor:
    """Multiplies by `linear`, split so that even one tile of tokens would fill the GPU."""
    programs = gpu().num_sms
    if quantized := _allocate_fp8(x, linear):
        fp8.quantize(x, quantized)
        programs *= 2  # Its tiles take half the shared memory.
    split_k = min(max(programs // triton.cdiv(len(linear.weight), 64), 1), _MAX_SPLIT_K)
    return _matmul(x, quantized, linear, split_k, apply_lora, gated=False)


def activated_linear(x: Tensor, matrix: Linear, activation: EncoderActivation) -> Tensor:
    return activate(linear(x, matrix), activation, x.dtype)


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    linear: Linear,
    apply_lora: LoraFn | None = None,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    """Adds the residual, normalizes and multiplies. Returns the result and the new residual."""
    quantized = _allocate_fp8(x, linear)
    normed, residual = normed_sum(x, residual, norm, quantized)
    return _matmul(normed, quantized, linear, 1, apply_lora, gated), residual


def norm_linear_pair(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    linear: Linear,
    small: Linear,
    apply_lora: LoraFn | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs `norm_linear`, and multiplies the same input by `small`."""
    quantized = _allocate_fp8(x, linear)
    normed, residual = normed_sum(x, residual, norm, quantized)
    if not (apply_lora or linear.grouped or small.grouped):
        tiling, small_tiling = _choose_tiling(normed, linear, 1), _choose_tiling(normed, small, 1)
        if tiling and small_tiling:
            pair = (linear, tiling), (small, small_tiling)
            return *small_batch.matmul_pair(normed, quantized, *pair), residual
    out = _matmul(normed, quantized, linear, 1, apply_lora, gated=False)
    small_out = logits(normed, small)
    return out, apply_lora(normed, small_out, small, False) if apply_lora else small_out, residual


norm_gated_linear = partial(norm_linear, gated=True)


def logits(hidden: Tensor, head: Linear) -> Tensor:
    """Multiplies by the LM head or a router, and returns float32."""
    if head.grouped:
        packed_tiling = packed_gemm.choose_tiling(len(hidden), head, invariant=True)
        return packed_gemm.matmul(hidden, head, packed_tiling, dtype=torch.float32)
    if head.scales is not None:
        return fp8_logits(hidden, head)
    if tiling := _choose_tiling(hidden, head, 1):
        return small_batch.matmul(hidden, head, tiling, dtype=torch.float32)
    return large_batch.matmul(hidden, head, 1, dtype=torch.float32)


def _decode_tiling(prefill_tiling: prefill.Tiling, queries_per_kv: int) -> prefill.Tiling:
    """Shrinks the query tile to one token's heads. The KV tile must stay that of prefills."""
    # On sm_100, tiles of fewer than 64 queries compile to older tensor-core instructions than
    # prefills' tiles do, which may round differently.
    smallest = min(prefill_tiling.block_m, 64) if gpu().has_tensor_memory else 16
    block_m = max(triton.next_power_of_2(queries_per_kv), smallest)
    return replace(prefill_tiling, block_m=block_m, num_warps=4)


def plan_attention(
    batch: Batch,
    block_table: Tensor,
    window: int | None,
    heads: int,
    cache: LayerCache,
    cap: float | None = None,
) -> AttentionFn:
    """Plans attention that launches the prefill kernel twice: for decodes, then for prefills."""
    cache = latent.split_heads(cache, heads)
    queries_per_kv = heads // cache.keys.shape[1]
    prefill_tiling = prefill.choose_tiling(cache, num_queries=0)
    # Latent attention's sums over positions are the same only in tiles of one shape.
    decode_tiling = (
        prefill_tiling if cache.rope_dim else _decode_tiling(prefill_tiling, queries_per_kv)
    )
    max_decodes = min(len(batch.positions), len(batch.order.rows))
    work = count_work(batch, None, queries_per_kv, window, WHOLE_CONTEXT, prefill_tiling.block_m)

    def attend(q: Tensor, cache: LayerCache, sinks: Tensor | None = None) -> Tensor:
        cache = latent.split_heads(cache, heads)
        out = q.new_empty(len(q), heads, cache.values.shape[3])
        args = q, cache, out, batch, block_table, window or 0, cap, work.seq_lens
        prefill.attend(
            *args, work.decode_ends, decode_tiling, sinks, invariant=True, num_programs=max_decodes
        )
        if batch.has_prefills:
            prefill.attend(*args, work.prefill_ends, prefill_tiling, sinks, invariant=True)
        return out.flatten(1)

    return attend
