"""Patches Triton's interpreter, which spends most of its time on work that changes no result."""

import inspect
from dataclasses import replace
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,  # Triton rounds toward zero.
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
INTEGERS = ("int32", "int64", "int")
# The pairs of types that numpy promotes as Triton does. "int" and "float" are Python's numbers.
PROMOTED_ALIKE = {(left, right) for left in INTEGERS for right in INTEGERS}
PROMOTED_ALIKE |= {("fp32", "fp32"), ("fp32", "float"), ("fp32", "int")}


def skip_idle_work():
    # The interpreter checks for integer overflow, but only debug mode looks at the outcome.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # The interpreter patches `triton.language` at every call, where once per launch is enough.
    patch = interpreter._patch_lang = cache(interpreter._patch_lang)
    launch = interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        patch.cache_clear()
        return launch(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    _find_builtins_once()
    _describe_each_type_once()
    _decode_fp8_by_table()
    for name, function in OPERATORS.items():
        _leave_to_numpy(f"__{name}__", function)
    for name in ("add", "sub", "mul"):
        _leave_to_numpy(f"__r{name}__", lambda a, b, function=OPERATORS[name]: function(b, a))
    _add_axes_in_numpy()
    _broadcast_in_numpy()


def _find_builtins_once():
    """Spares each launch the search of whole modules for the functions that it must patch."""

    @cache
    def names(owner):
        return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]

    def patch_builtins(owner, *rest):
        for name in names(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *rest)

    interpreter._patch_builtin = patch_builtins


def _describe_each_type_once():
    """Remembers what Triton derives from a type at every operation: its shape and numpy's dtype.

    A type's name holds its shape and its element type, so the name is the key.
    """
    to_numpy, init_block, init_tensor = (
        interpreter._get_np_dtype,
        tl.block_type.__init__,
        tl.tensor.__init__,
    )
    dtypes, blocks, tensors = {}, {}, {}

    def numpy_dtype(kind):
        if kind.name not in dtypes:
            dtypes[kind.name] = to_numpy(kind)
        return dtypes[kind.name]

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key in blocks:
            vars(self).update(blocks[key], element_ty=element_ty)
        else:
            init_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))

    def tensor(self, handle, type):
        if type.name in tensors:
            vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)
        else:
            init_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}

    interpreter._get_np_dtype = numpy_dtype
    tl.block_type.__init__, tl.tensor.__init__ = block, tensor


def _decode_fp8_by_table():
    """Has the interpreter convert each of the 256 values of an FP8 type only once."""
    convert = interpreter._convert_float
    table = cache(lambda *types: convert(np.arange(256, dtype=np.uint8), *types))

    def convert_float(data, source, *target):
        if source.primitive_bitwidth != 8:
            return convert(data, source, *target)
        return table(source, *target)[data.view(np.uint8)]

    interpreter._convert_float = convert_float


def _like(model, data):
    """Returns a tensor of the same type as `model` that holds `data`."""
    tensor, handle = object.__new__(tl.tensor), object.__new__(interpreter.TensorHandle)
    handle.data, handle.dtype, handle.attr = data, model.handle.dtype, {}
    tensor.__dict__ = model.__dict__ | {"handle": handle}
    return tensor


def _form(tensor):
    handle = tensor.handle
    return tensor.type.name, handle.dtype.name, handle.data.dtype, handle.data.shape


def _same(data, expected):
    is_alike = (data.dtype, data.shape) == (expected.dtype, expected.shape)
    return is_alike and data.tobytes() == expected.tobytes()


def _leave_to_numpy(name, function):
    """Has Triton check and promote an operator's operands only once for each pair of types.

    If numpy alone then gives the same bits, it computes the later results for that pair.
    """
    in_triton, shortcuts = getattr(tl.tensor, name), {}

    def learn(left, right_type, right, result):
        types, is_logical = (left.dtype.name, right_type), name in ("__and__", "__or__")
        if name == "__add__" and left.dtype.is_ptr() and right_type in INTEGERS:
            size = max(1, left.dtype.element_ty.primitive_bitwidth // 8)

            def compute(pointers, offsets):
                return pointers + (np.asarray(offsets, np.int64) * size).astype(np.uint64)
        elif types in PROMOTED_ALIKE or (types == ("int1", "int1") and is_logical):
            compute = function
        else:
            return None
        return (
            (compute, result)
            if _same(compute(left.handle.data, right), result.handle.data)
            else None
        )

    def operator(self, other, _semantic=None):
        right = other.value if type(other) is tl.constexpr else other
        kind = type(right)
        if kind is tl.tensor:
            key, right_type, right = (
                (_form(self), _form(right)),
                right.dtype.name,
                right.handle.data,
            )
        elif kind is float or (kind is int and abs(right) < 2**31):
            key, right_type = (_form(self), kind), kind.__name__
        else:
            return in_triton(self, other, _semantic=interpreter.interpreter_semantic)
        if not (shortcut := shortcuts.get(key)):
            result = in_triton(self, other, _semantic=interpreter.interpreter_semantic)
            if key not in shortcuts:
                shortcuts[key] = learn(self, right_type, right, result)
            if not (shortcut := shortcuts[key]):
                return result
        return _like(shortcut[1], shortcut[0](self.handle.data, right))

    setattr(tl.tensor, name, operator)


def _add_axes_in_numpy():
    """Has Triton derive the type of an expression such as `x[:, None]` only once."""
    in_triton, results = tl.tensor.__getitem__, {}

    def index(self, slices, _semantic=None):
        key = _form(self), repr(slices)
        if key not in results:
            results[key] = in_triton(self, slices, _semantic=interpreter.interpreter_semantic)
        return _like(results[key], self.handle.data.reshape(results[key].handle.data.shape))

    tl.tensor.__getitem__ = index


def _broadcast_in_numpy():
    """Has Triton derive only once the types to which it broadcasts two tensors."""
    semantic = interpreter.interpreter_semantic
    in_triton, results = semantic.broadcast_impl_value, {}

    def stretch(tensor, model):
        if model is None:
            return tensor
        data, wanted = tensor.handle.data, model.handle.data
        if tensor.type.is_block():
            return _like(model, np.broadcast_to(data, wanted.shape))
        return _like(model, np.full(wanted.shape, data, wanted.dtype))

    def broadcast(left, right):
        key = _form(left), _form(right)
        if key not in results:
            pairs = zip((left, right), in_triton(left, right), strict=True)
            results[key] = [None if new is old else new for old, new in pairs]
        return tuple(map(stretch, (left, right), results[key]))

    semantic.broadcast_impl_value = broadcast
