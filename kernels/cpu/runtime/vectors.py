"""Gives numba code a SIMD vector of 16 float32 lanes, with loads, stores and arithmetic.

LLVM splits the vector across whatever registers the CPU has, so one kernel serves every target.
Kernels get tensors as bare pointers: a uint16 pointer stands for bfloat16 and a uint8 pointer for
FP8. Loads convert those to float32, and stores convert back.

A function whose first parameter is `b`, an llvmlite IR builder, emits LLVM IR. Once it is wrapped
by `llvm_op`, kernels call it without that parameter.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from headrace.kernels.state import FP8_MAX

LANES = 16
F32, I8, I16, I32, I64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _Vector(types.Type):
    """The numba type of a vector."""


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    """Tells numba to represent a vector as LLVM's <16 x float>."""

    def __init__(self, manager, kind):
        super().__init__(manager, kind, FLOATS)


vector = _Vector("vector")


# Helpers for emitting LLVM IR


def emit_call(b: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    """Calls the LLVM intrinsic or C function `name`, whose return type is `result`."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), args, **options)


def constant(kind: Any, value: float) -> Any:
    """Returns a constant of the vector type `kind` with `value` in every lane."""
    return ir.Constant(kind, [value] * LANES)


def broadcast(b: Any, scalar: Any) -> Any:
    """Returns a vector with the run-time value `scalar` in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return b.shuffle_vector(b.insert_element(empty, scalar, I32(0)), empty, constant(WORDS, 0))


def emit_fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return emit_call(b, "llvm.fmuladd.v16f32", FLOATS, x, y, z)


def emit_load(b: Any, pointer: Any, kind: Any) -> Any:
    """Loads a value of type `kind` from a pointer of any type and alignment."""
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1)


def emit_store(b: Any, pointer: Any, value: Any) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_prefetch(b: Any, pointer: Any) -> None:
    pointer = b.bitcast(pointer, I8.as_pointer())
    # The constants mean: for reading, into every cache level, as data.
    emit_call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


def llvm_op(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Returns a decorator that makes `emit(builder, *values)` callable from numba code.

    `result` and `parameters` are numba types. A parameter of None accepts any type, and a result of
    None has the first argument's type.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def typer(context, *actual_types):
            arg_types = [
                wanted or kind for wanted, kind in zip(parameters, actual_types, strict=True)
            ]
            signature = (result or arg_types[0])(*arg_types)
            return signature, lambda context, b, signature, values: emit(b, *values)

        # numba reads the number of arguments from the function's signature.
        by_count = [
            lambda c, p: typer(c, p),
            lambda c, p, q: typer(c, p, q),
            lambda c, p, q, r: typer(c, p, q, r),
            lambda c, p, q, r, s: typer(c, p, q, r, s),
        ]
        return intrinsic(by_count[len(parameters) - 1])

    return define


def _lanes_below(b: Any, count: Any) -> Any:
    """Returns a mask that is true in the first `count` lanes."""
    lanes = ir.Constant(WORDS, list(range(LANES)))
    return b.icmp_signed("<", lanes, broadcast(b, b.trunc(count, I32)))


def from_fp8(b: Any, words: Any) -> Any:
    """Converts the FP8 (E4M3) number in each 32-bit lane's highest byte to float32."""
    # Move the exponent and mantissa to float32's positions, and change the bias from 7 to 127.
    bits = b.lshr(b.and_(words, constant(WORDS, 0x7F000000)), constant(WORDS, 4))
    normal = b.bitcast(b.add(bits, constant(WORDS, 120 << 23)), FLOATS)
    # A zero exponent has no implicit leading one. Only then is this the smaller of the two.
    subnormal = emit_fma(b, normal, constant(FLOATS, 2.0), constant(FLOATS, -(2.0**-6)))
    magnitude = b.bitcast(
        b.select(b.fcmp_ordered("<", subnormal, normal), subnormal, normal), WORDS
    )
    return b.bitcast(b.or_(magnitude, b.and_(words, constant(WORDS, -(1 << 31)))), FLOATS)


def _to_fp8(b: Any, values: Any) -> Any:
    """Converts float32 to FP8 (E4M3), rounding to nearest even and saturating at FP8_MAX."""
    magnitude = emit_call(b, "llvm.fabs.v16f32", FLOATS, values)
    magnitude = b.select(
        b.fcmp_ordered("<", magnitude, constant(FLOATS, FP8_MAX)),
        magnitude,
        constant(FLOATS, FP8_MAX),
    )
    bits = b.bitcast(magnitude, WORDS)
    # Round away the low 20 bits of the mantissa, and change the exponent's bias from 127 to 7.
    odd = b.and_(b.lshr(bits, constant(WORDS, 20)), constant(WORDS, 1))
    normal = b.lshr(
        b.add(b.add(bits, odd), constant(WORDS, 0x7FFFF - (120 << 23))), constant(WORDS, 20)
    )
    # The last bit of a float32 near 2**14 is worth 2**-9, the spacing of FP8's subnormals.
    subnormal = b.bitcast(b.fadd(magnitude, constant(FLOATS, 2.0**14)), WORDS)
    code = b.select(b.fcmp_ordered("<", magnitude, constant(FLOATS, 2.0**-6)), subnormal, normal)
    sign = b.and_(b.lshr(b.bitcast(values, WORDS), constant(WORDS, 24)), constant(WORDS, 0x80))
    return b.trunc(b.or_(code, sign), ir.VectorType(I8, LANES))


def _to_stored_type(b: Any, values: Any, pointer: Any) -> Any:
    """Converts float32 to the type that `pointer` points at, rounding to nearest even."""
    if pointer.type.pointee == F32:
        return values
    if pointer.type.pointee == I8:
        return _to_fp8(b, values)
    bits = b.bitcast(values, WORDS)
    odd = b.and_(b.lshr(bits, constant(WORDS, 16)), constant(WORDS, 1))
    rounded = b.lshr(b.add(b.add(bits, odd), constant(WORDS, 0x7FFF)), constant(WORDS, 16))
    # Rounding could turn a NaN into another number, so NaN becomes bfloat16's own, 0x7FC0.
    kept = b.select(b.fcmp_unordered("uno", values, values), constant(WORDS, 0x7FC0), rounded)
    return b.trunc(kept, ir.VectorType(I16, LANES))


# Memory


@llvm_op(None, None, types.int64)
def at(b, pointer, offset):
    """Returns `pointer` advanced by `offset` elements."""
    return b.gep(pointer, [offset])


@llvm_op(types.CPointer(types.float32), types.int64)
def stack_alloc(b, count):
    """Returns `count` uninitialized floats on the stack, valid until the calling function returns.

    Never call it in a loop: the stack would grow with every iteration.
    """
    memory = b.alloca(F32, count)
    memory.align = 64
    return memory


@llvm_op(types.void, None)
def prefetch(b, pointer):
    emit_prefetch(b, pointer)


@llvm_op(vector, None, types.int64, types.int64)
def load(b, pointer, offset, count):
    """Loads the first `count` lanes from `pointer[offset:]`, or all 16 if `count` is larger.

    The other lanes are zero and their memory is not touched, so a loop needs no separate tail.
    """
    element, pointer = pointer.type.pointee, b.gep(pointer, [offset])
    kind = ir.VectorType(element, LANES)
    result = cgutils.alloca_once(b, kind)
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(emit_load(b, pointer, kind), result)
        with part:
            name = f"llvm.masked.load.v16{element.intrinsic_name}.p0"
            mask = _lanes_below(b, count)
            b.store(emit_call(b, name, kind, pointer, I32(1), mask, constant(kind, 0)), result)
    loaded = b.load(result)
    if element == F32:
        return loaded
    if element == I8:
        return from_fp8(b, b.shl(b.zext(loaded, WORDS), constant(WORDS, 24)))
    return b.bitcast(b.shl(b.zext(loaded, WORDS), constant(WORDS, 16)), FLOATS)


@llvm_op(types.void, None, types.int64, types.int64, vector)
def store(b, pointer, offset, count, values):
    """Stores the first `count` lanes to `pointer[offset:]`, or all 16 if `count` is larger."""
    values, pointer = _to_stored_type(b, values, pointer), b.gep(pointer, [offset])
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            emit_store(b, pointer, values)
        with part:
            name = f"llvm.masked.store.v16{values.type.element.intrinsic_name}.p0"
            emit_call(b, name, ir.VoidType(), values, pointer, I32(1), _lanes_below(b, count))


@llvm_op(types.float32, None, types.int64)
def load_scalar(b, pointer, offset):
    """Loads one number as float32. Unlike `load`, it reads an 8-bit number as int8, not FP8."""
    value = b.load(b.gep(pointer, [offset]))
    if value.type == I16:
        return b.bitcast(b.shl(b.zext(value, I32), I32(16)), F32)
    return b.sitofp(value, F32) if value.type == I8 else value


@llvm_op(types.void, None, types.int64, types.float32)
def store_scalar(b, pointer, offset, value):
    """Stores one number, converted as `store` converts it."""
    b.store(
        b.extract_element(_to_stored_type(b, broadcast(b, value), pointer), I32(0)),
        b.gep(pointer, [offset]),
    )


# Arithmetic

splat = llvm_op(vector, types.float32)(broadcast)
"""`splat(x)` is a vector with `x` in every lane."""
fma = llvm_op(vector, vector, vector, vector)(emit_fma)
"""`fma(x, y, z)` is `x * y + z`."""


def _define_operator(function: Any, instruction: str) -> None:
    """Makes a Python operator on two vectors compile to the LLVM `instruction`."""
    apply = llvm_op(vector, vector, vector)(lambda b, x, y: getattr(b, instruction)(x, y))

    @overload(function)
    def choose(x, y):
        return (lambda x, y: apply(x, y)) if x == vector and y == vector else None


for _name in ("add", "sub", "mul"):
    _define_operator(getattr(operator, _name), f"f{_name}")
_define_operator(operator.truediv, "fdiv")


def _maximum(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", y, x), y, x)


maximum = llvm_op(vector, vector, vector)(_maximum)
"""`maximum(x, y)` is the larger value in each lane. A NaN in `y` is ignored."""


def _reduce(b: Any, values: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combines all lanes into one number, pairwise and always in the same order."""
    for distance in (8, 4, 2, 1):
        order = ir.Constant(WORDS, [lane ^ distance for lane in range(LANES)])
        values = combine(values, b.shuffle_vector(values, values, order))
    return b.extract_element(values, I32(0))


@llvm_op(types.float32, vector)
def reduce_sum(b, values):
    return _reduce(b, values, b.fadd)


@llvm_op(types.float32, vector)
def reduce_max(b, values):
    return _reduce(b, values, lambda x, y: _maximum(b, x, y))


@llvm_op(vector, vector, types.int64, types.int64)
def mask_outside(b, values, first, end):
    """Sets the lanes before `first`, and from `end` on, to -inf."""
    inside = b.and_(b.not_(_lanes_below(b, first)), _lanes_below(b, end))
    return b.select(inside, values, constant(FLOATS, -math.inf))


@llvm_op(vector, vector, types.float32)
def mask_below(b, values, threshold):
    """Sets the lanes that are below `threshold` to -inf."""
    below = b.fcmp_ordered("<", values, broadcast(b, threshold))
    return b.select(below, constant(FLOATS, -math.inf), values)


@llvm_op(types.int64, vector, types.float32)
def count_at_least(b, values, threshold):
    """Returns how many lanes are at least `threshold` or are NaN."""
    bits = b.bitcast(b.fcmp_unordered(">=", values, broadcast(b, threshold)), I16)
    return b.zext(b.ctpop(bits), I64)


def _polynomial(b: Any, x: Any, coefficients: Sequence[float]) -> Any:
    """Evaluates a polynomial by Horner's rule. The constant term comes first."""
    result = constant(FLOATS, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = emit_fma(b, result, x, constant(FLOATS, coefficient))
    return result


@llvm_op(vector, vector)
def exp(b, x):
    """Returns e**x in each lane, as 2**power times a Taylor series of what remains of x.

    To stay within float32, the result is zero below -87 and stops growing at 88. NaN stays NaN.
    """
    underflows = b.fcmp_ordered("<", x, constant(FLOATS, -87.0))
    x = b.select(b.fcmp_ordered(">", x, constant(FLOATS, 88.0)), constant(FLOATS, 88.0), x)
    x = _maximum(b, x, constant(FLOATS, -87.0))
    # Adding 1.5 * 2**23 rounds to an integer, and leaves that integer in the low bits.
    # 127 is float32's exponent bias, so shifting those bits up by 23 gives 2**power.
    shift = constant(FLOATS, 1.5 * 2**23 + 127)
    shifted = emit_fma(b, x, constant(FLOATS, math.log2(math.e)), shift)
    power = b.fsub(shifted, shift)
    # Subtract power * log(2) in two parts. The first has so few bits that its product is exact.
    for part in (355 / 512, math.log(2) - 355 / 512):
        x = emit_fma(b, power, constant(FLOATS, -part), x)
    series = _polynomial(b, x, [1 / math.factorial(n) for n in range(8)])
    scale = b.bitcast(b.shl(b.bitcast(shifted, WORDS), constant(WORDS, 23)), FLOATS)
    return b.select(underflows, constant(FLOATS, 0.0), b.fmul(series, scale))


@llvm_op(vector, vector)
def exp2_of_negative(b, x):
    """Returns 2**x in each lane for x <= 0, in half the instructions of `exp`. NaN stays NaN.

    The result is never below 2**-60, so products with it are not subnormal, which would be slow.
    """
    x = _maximum(b, x, constant(FLOATS, -60.0))
    shift = constant(FLOATS, 1.5 * 2**23 + 127)  # As in `exp`.
    shifted = b.fadd(x, shift)
    rest = b.fsub(x, b.fsub(shifted, shift))
    series = _polynomial(b, rest, [math.log(2) ** n / math.factorial(n) for n in range(7)])
    scale = b.bitcast(b.shl(b.bitcast(shifted, WORDS), constant(WORDS, 23)), FLOATS)
    return b.fmul(series, scale)
