"""Emits the inner loop of every CPU matmul: a tile of a few tokens times one packed panel.

The loop is written as LLVM IR, with the tokens unrolled, so that all of its sums stay in registers.
`packing.py` describes panels, and `b` is always an llvmlite IR builder. Each output is summed in
the same order whatever tile its token is in, so results do not depend on the batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from headrace.kernels.cpu.runtime.packing import PANEL
from headrace.kernels.cpu.runtime.target import ACCUMULATORS
from headrace.kernels.cpu.runtime.vectors import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    WORDS,
    broadcast,
    constant,
    emit_call,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_store,
    from_fp8,
)

# A token needs two accumulators, one for each half of the panel. With few registers, a tile takes
# the halves one after the other, so that it can hold more tokens.
TILE_TOKENS = ACCUMULATORS // 2 if ACCUMULATORS >= 16 else ACCUMULATORS
# The tiles of a large batch read one panel again and again, and it is too large for the first-level
# cache. So they also prefetch this many words ahead in it, from the second level.
_NEAR_WORDS = 4 * PANEL


class _Bfloat(ir.Type):
    """LLVM's bfloat16 type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_Bfloat(), 2 * LANES)


def _as_floats(b: Any, words: Any, element: Any) -> list[Any]:
    """Unpacks a vector of words into one float32 vector for each input feature that they hold.

    `element` is the weights' numba type: uint16 stands for bfloat16, and uint8 for FP8.
    """
    if element == types.float32:
        return [b.bitcast(words, FLOATS)]
    if element == types.uint16:
        halves = b.shl(words, constant(WORDS, 16)), b.and_(words, constant(WORDS, -0x10000))
        return [b.bitcast(half, FLOATS) for half in halves]
    high_bytes = [b.shl(words, constant(WORDS, shift)) for shift in (24, 16, 8, 0)]
    if element == types.uint8:
        return [from_fp8(b, byte) for byte in high_bytes]
    return [b.sitofp(b.ashr(byte, constant(WORDS, 24)), FLOATS) for byte in high_bytes]


def _as_pairs(b: Any, words: Any, element: Any) -> list[Any]:
    """Unpacks a vector of words into one vector of bfloat16 pairs for every two input features.

    Every int8 and FP8 number is exact in bfloat16.
    """
    if element == types.uint16:
        return [words]
    bits = [b.bitcast(values, WORDS) for values in _as_floats(b, words, element)]
    return [b.or_(b.lshr(bits[low], constant(WORDS, 16)), bits[low + 1]) for low in (0, 2)]


def _dot(b: Any, weights: Any, values: Any, sums: Any) -> Any:
    """Adds each lane's dot product of two bfloat16 pairs to `sums`."""
    pairs = b.bitcast(weights, _PAIRS), b.bitcast(values, _PAIRS)
    return emit_call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)


def _emit_loop(b: Any, element: Any, arguments: list[Any], tokens: int, halves: list[int]) -> None:
    """Emits the loop over `in_features` for `tokens` tokens and those `halves` of the panel."""
    out, x, in_features, _, panel, prefetch_from, prefetch_step = arguments
    paired = x.type.pointee == I16
    unpack, add, unit = (_as_pairs, _dot, I32) if paired else (_as_floats, emit_fma, F32)
    per_word = 32 // element.bitwidth
    token_inputs = [b.gep(x, [b.mul(in_features, I64(token))]) for token in range(tokens)]
    token_inputs = [b.bitcast(token_input, unit.as_pointer()) for token_input in token_inputs]
    panel, prefetch_from = (
        b.bitcast(panel, I32.as_pointer()),
        b.bitcast(prefetch_from, I8.as_pointer()),
    )
    outputs = [(token, half) for token in range(tokens) for half in halves]
    sums = {cell: cgutils.alloca_once_value(b, constant(FLOATS, 0.0)) for cell in outputs}
    with cgutils.for_range(b, b.udiv(in_features, I64(per_word))) as loop:
        for half in halves:
            emit_prefetch(
                b,
                b.gep(
                    prefetch_from,
                    [b.mul(b.add(b.shl(loop.index, I64(1)), I64(half)), prefetch_step)],
                ),
            )
        words = b.gep(panel, [b.mul(loop.index, I64(PANEL))])
        for half in halves if 2 * tokens > TILE_TOKENS else ():
            emit_prefetch(b, b.gep(words, [I64(_NEAR_WORDS + half * LANES)]))
        loaded = [emit_load(b, b.gep(words, [I64(half * LANES)]), WORDS) for half in halves]
        parts = list(zip(*(unpack(b, each_half, element) for each_half in loaded), strict=True))
        for index, part in enumerate(parts):
            column = b.add(b.mul(loop.index, I64(len(parts))), I64(index))
            for token, token_input in enumerate(token_inputs):
                values = broadcast(b, b.load(b.gep(token_input, [column]), align=1))
                for half, weights in zip(halves, part, strict=True):
                    b.store(add(b, weights, values, b.load(sums[token, half])), sums[token, half])
    for token, half in outputs:
        emit_store(b, b.gep(out, [I64(token * PANEL + half * LANES)]), b.load(sums[token, half]))


def emit_tiles(b: Any, tokens: Any, most: int, emit_loop: Callable[[int, list[int]], None]) -> None:
    """Branches on `tokens`, and calls `emit_loop(count, halves)` to emit each count's passes."""
    after = b.append_basic_block("after")
    switch = b.switch(tokens, after)
    for count in range(1, most + 1):
        switch.add_case(I64(count), block := b.append_basic_block("tile"))
        b.position_at_end(block)
        for halves in [[0, 1]] if 2 * count <= ACCUMULATORS else [[0], [1]]:
            emit_loop(count, halves)
        b.branch(after)
    b.position_at_end(after)


@intrinsic
def matmul_tile(typing, out, x, in_features, tokens, panel, prefetch_from, prefetch_step):
    """Writes `x` [tokens, in_features] times one panel to `out` [tokens, PANEL].

    `tokens` is at most TILE_TOKENS, and each count has its own unrolled loop. `x` is float32, or
    bfloat16 if the CPU has bfloat16 dot products. Prefetching starts at `prefetch_from`, and moves
    on `prefetch_step` bytes for each cache line of the panel.
    """

    def emit(context, b, signature, arguments):
        emit_tiles(b, arguments[3], TILE_TOKENS, partial(_emit_loop, b, panel.dtype, arguments))

    return types.void(out, x, types.int64, types.int64, panel, prefetch_from, types.int64), emit


@intrinsic
def call_tile(typing, address, out, x, in_features, tokens, panel, prefetch_from, prefetch_step):
    """Is `matmul_tile` if `address` is None, and otherwise calls the C function there instead.

    That function takes `matmul_tile`'s arguments, and then a null pointer.
    """

    def emit(context, b, signature, values):
        if address == types.none:
            emit_tiles(b, values[4], TILE_TOKENS, partial(_emit_loop, b, panel.dtype, values[1:]))
        else:
            arguments = [*values[1:], cgutils.voidptr_t(None)]
            kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
            b.call(b.inttoptr(values[0], kind.as_pointer()), arguments)

    count = types.int64
    return types.void(address, out, x, count, count, panel, prefetch_from, count), emit
