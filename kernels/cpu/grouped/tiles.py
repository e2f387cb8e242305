"""Emits the inner loop of a grouped matmul: a tile of a few tokens times one packed panel.

It stands in for `matmul_tile` in `runtime/tiles.py`. Each format's loop is compiled on first use as
a function of its own, which the matmul kernels call by its address, so they serve every format.

A group's products are summed exactly, in int32, and then scaled and added to a float32 sum. The sum
is at most 128 * 255 * 32,767, or half of int32's range. Groups are added in the same order whatever
tile a token is in, so results do not depend on the batch.

`b` is always an llvmlite IR builder.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from headrace.kernels.cpu.grouped.inputs import FP4_ZERO, HEADER, OFFSET_WORD, SCALE_WORD
from headrace.kernels.cpu.grouped.packing import GroupedLinear, group_offsets
from headrace.kernels.cpu.runtime.compiler import compile_kernel
from headrace.kernels.cpu.runtime.packing import PANEL
from headrace.kernels.cpu.runtime.target import INTEGER_BITS
from headrace.kernels.cpu.runtime.tiles import TILE_TOKENS, emit_tiles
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
)
from headrace.kernels.state import FP4_VALUES, FP8, GroupFormat, Linear

# Unpacking needs more registers than AVX2 has left beside a full tile's sums.
GROUPED_TILE_TOKENS = TILE_TOKENS - (INTEGER_BITS == 256)
# These are other views of a vector of words.
_SHORTS, _BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
_LINE = 64  # The bytes in a cache line, and in a vector.
_X86_DOT = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}
_X86_LOOK_UP = {256: "llvm.x86.avx2.pshuf.b", 512: "llvm.x86.avx512.pshuf.b.512"}


def _select(b: Any, first: Any, second: Any, lanes: range) -> Any:
    """Returns those lanes of two vectors that are laid end to end."""
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), [*lanes]))


def _by_register(b: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Returns `emit(b, *vectors)`, computed in two halves if a register holds only half."""
    if INTEGER_BITS == 512:
        return emit(b, *vectors)

    def halves(whole: Any) -> list[Any]:
        half = whole.type.count // 2
        return [_select(b, whole, whole, range(first, first + half)) for first in (0, half)]

    low, high = (emit(b, *each) for each in zip(*map(halves, vectors), strict=True))
    return _select(b, low, high, range(2 * low.type.count))


def _x86_add_dot(b: Any, sums: Any, x: Any, y: Any) -> Any:
    sums = b.add(sums, emit_call(b, _X86_DOT[INTEGER_BITS], sums.type, x, y))
    # This assembly is empty. Without it, LLVM reorders the integer sums and runs out of registers.
    return b.asm(ir.FunctionType(sums.type, [sums.type]), "", "=v,0", [sums], True)


def _x86_look_up(b: Any, table: Any, indices: Any) -> Any:
    return emit_call(b, _X86_LOOK_UP[INTEGER_BITS], table.type, table, indices)


def _add_dot(b: Any, sums: Any, x: Any, y: Any) -> Any:
    """Adds each lane's dot product of two int16 pairs to `sums`."""
    if INTEGER_BITS:
        return _by_register(b, _x86_add_dot, sums, x, y)
    wide = ir.VectorType(I32, 2 * LANES)
    products = b.mul(b.sext(x, wide), b.sext(y, wide))
    even, odd = (_select(b, products, products, range(first, 2 * LANES, 2)) for first in (0, 1))
    return b.add(sums, b.add(even, odd))


def _from_fp4(b: Any, codes: Any) -> Any:
    """Turns each byte's FP4 code into twice its value plus FP4_ZERO."""
    if INTEGER_BITS:
        table = [int(2 * value) + FP4_ZERO for value in FP4_VALUES]
        return _by_register(b, _x86_look_up, ir.Constant(_BYTES, table * 4), codes)
    # Doubled, the sizes are 0, 1, 2, 3, 4, 6, 8 and 12: the step doubles after 4 and after 6.
    size = index = b.and_(codes, _BYTES(7))
    for last in (4, 6, 6):
        beyond = b.icmp_unsigned(">", index, _BYTES(last))
        size = b.add(size, b.select(beyond, b.sub(index, _BYTES(last)), _BYTES(0)))
    negative = b.icmp_unsigned(">", codes, _BYTES(7))
    return b.add(b.select(negative, b.sub(_BYTES(0), size), size), _BYTES(FP4_ZERO))


def _unpack(b: Any, codes: Any, storage: GroupFormat) -> Iterator[Any]:
    """Yields a vector of int16 pairs for every two input features in a vector of words.

    One shift and mask takes bytes 0 and 2 of a word, or 1 and 3, so those features make the pairs.
    """
    if storage.codes == "int4":
        for shift in (0, 8, 4, 12):
            yield b.and_(b.lshr(codes, _SHORTS(shift)), _SHORTS(15))
        return
    for shift in range(0, 8, storage.bits):
        values = codes
        if storage.bits == 4:
            nibbles = b.and_(b.lshr(codes, _SHORTS(shift)), _SHORTS(0x0F0F))
            values = b.bitcast(_from_fp4(b, b.bitcast(nibbles, _BYTES)), _SHORTS)
        yield b.and_(values, _SHORTS(255))
        yield b.lshr(values, _SHORTS(8))


def _from_float16(b: Any, bits: Any) -> Any:
    if INTEGER_BITS:  # Every CPU with AVX2 has an instruction for it.
        return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Move the exponent and mantissa to float32's positions, and change the bias from 15 to 127.
    words = b.and_(b.shl(b.sext(bits, WORDS), WORDS(13)), WORDS(~0x70000000))
    return b.fmul(b.bitcast(words, FLOATS), constant(FLOATS, 2.0**112))


def _load_scales(b: Any, pointer: Any, dtype: torch.dtype) -> Any:
    """Loads a vector of scales as float32. uint8 stands for MXFP4's powers of two."""
    bits = emit_load(b, pointer, ir.VectorType(ir.IntType(8 * dtype.itemsize), LANES))
    if dtype == torch.float16:
        return _from_float16(b, bits)
    if dtype == FP8:  # The same move as float16's to float32. The bias changes from 7 to 15.
        kind = ir.VectorType(I16, LANES)
        bits = b.and_(b.shl(b.sext(bits, kind), kind(7)), kind(~0x4000))
        return b.fmul(_from_float16(b, bits), constant(FLOATS, 2.0**8))
    if dtype != torch.float32:
        bits = b.shl(b.zext(bits, WORDS), WORDS(16 if dtype == torch.bfloat16 else 23))
    return b.bitcast(bits, FLOATS)


def _emit_loop(
    b: Any, storage: GroupFormat, terms: int, arguments: list[Any], tokens: int, halves: list[int]
) -> None:
    """Emits the loop over the inputs' terms for `tokens` tokens and those `halves` of the panel.

    `arguments` are those of `_tile`. For each token and half, `sums` has one term's integer sums in
    registers, and `totals` points at the float32 sums in `out`.
    """
    out, x, x_stride, _, panel, prefetch_from, prefetch_step = arguments
    panel, prefetch_from = (b.bitcast(each, I8.as_pointer()) for each in (panel, prefetch_from))
    scales_at, zero_points_at, group_bytes = group_offsets(storage)
    input_words, pairs = HEADER + storage.group_size // 2, 16 // storage.bits
    outputs = [(token, half) for token in range(tokens) for half in halves]
    sums = {cell: cgutils.alloca_once(b, WORDS) for cell in outputs}
    totals = {
        (token, half): b.gep(out, [I64(token * PANEL + half * LANES)]) for token, half in sums
    }
    for total in totals.values():
        emit_store(b, total, constant(FLOATS, 0.0))

    with cgutils.for_range(b, b.udiv(x_stride, I64(input_words))) as term:
        # All the terms of a group read the same weights.
        start = b.mul(b.udiv(term.index, I64(terms)), I64(group_bytes))
        inputs = b.gep(x, [b.mul(term.index, I64(input_words))])

        def weights_at(offset: Any) -> Any:
            return b.gep(panel, [b.add(start, offset)])

        def input_word(token: int, index: Any, kind: Any = I32) -> Any:
            word = b.gep(inputs, [b.add(b.mul(x_stride, I64(token)), index)])
            return broadcast(b, emit_load(b, word, kind))

        def prefetch(line: Any) -> None:
            """Prefetches this tile's share for one of the group's cache lines."""
            before = b.udiv(b.mul(start, prefetch_step), I64(_LINE))
            emit_prefetch(b, b.gep(prefetch_from, [b.add(before, b.mul(line, prefetch_step))]))

        for line in range(scales_at // _LINE, -(-group_bytes // _LINE)):
            if line % 2 in halves:
                prefetch(I64(line))
        # Each sum starts from what the zero point takes away, so codes are multiplied as they are.
        for token, half in outputs:
            offset = input_word(token, I64(OFFSET_WORD))
            if storage.zero_points:
                pointer = weights_at(I64(zero_points_at + half * LANES))
                zero_points = emit_load(b, pointer, ir.VectorType(I8, LANES))
                offset = b.mul(offset, b.zext(zero_points, WORDS))
            b.store(offset, sums[token, half])
        # Add the products. A cache line holds one word of codes for each channel of a half.
        with cgutils.for_range(b, I64(scales_at // (4 * PANEL))) as word:
            for half in halves:
                prefetch(line := b.add(b.shl(word.index, I64(1)), I64(half)))
                codes = emit_load(b, weights_at(b.mul(line, I64(_LINE))), _SHORTS)
                for pair, weights in enumerate(_unpack(b, codes, storage)):
                    column = b.add(b.mul(word.index, I64(pairs)), I64(HEADER + pair))
                    for token in range(tokens):
                        values = b.bitcast(input_word(token, column), _SHORTS)
                        cell = sums[token, half]
                        b.store(_add_dot(b, b.load(cell), weights, values), cell)
        # Apply the weights' scales and the term's, and add the result to the totals.
        for half in halves:
            pointer = weights_at(I64(scales_at + half * LANES * storage.scale_dtype.itemsize))
            scales = _load_scales(b, pointer, storage.scale_dtype)
            for token in range(tokens):
                scaled = b.fmul(b.sitofp(b.load(sums[token, half]), FLOATS), scales)
                total = emit_load(b, totals[token, half], FLOATS)
                total = emit_fma(b, scaled, input_word(token, I64(SCALE_WORD), F32), total)
                emit_store(b, totals[token, half], total)


class _Format(types.Dummy):
    """The numba type of an argument that only says what to compile a function for."""

    def __init__(self, storage: GroupFormat, terms: int) -> None:
        super().__init__(f"{storage} in {terms} terms")
        self.storage, self.terms = storage, terms


register_model(_Format)(models.OpaqueModel)


@intrinsic
def _multiply(typing, out, x, x_stride, tokens, panel, prefetch_from, prefetch_step, kind):
    def emit(context, b, signature, arguments):
        emit_tiles(
            b,
            arguments[3],
            GROUPED_TILE_TOKENS,
            partial(_emit_loop, b, kind.storage, kind.terms, arguments[:-1]),
        )

    return types.void(out, x, x_stride, tokens, panel, prefetch_from, prefetch_step, kind), emit


def _tile(out, x, x_stride, tokens, panel, prefetch_from, prefetch_step, kind):
    """Does what `matmul_tile` does, for `x` [tokens, x_stride] from `round_inputs`."""
    _multiply(out, x, x_stride, tokens, panel, prefetch_from, prefetch_step, kind)


def tile_address(matrix: Linear) -> int | None:
    """Returns the address of the matrix's inner loop, or None if it is not a grouped matrix."""
    if not matrix.grouped:
        return None
    assert isinstance(matrix, GroupedLinear)
    words, count = types.CPointer(types.int32), types.int64
    kind = _Format(replace(matrix.grouped, reordered=False), matrix.terms)
    arg_types = types.CPointer(types.float32), words, count, count, words, words, count, kind
    return compile_kernel(_tile, arg_types)
