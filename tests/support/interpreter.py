"""Patches Triton's interpreter, which spends most of its time on work that changes no result."""

from dataclasses import replace
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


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
    _describe_each_type_once()
    _decode_fp8_by_table()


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
