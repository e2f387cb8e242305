"""Floats as safetensors stores them. numpy has no bfloat16, so they are looked at as bits."""

import numpy as np

from headrace.config import Dtype

DTYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

# The integer type of the same width, and the exponent's bits: all are set in NaN and infinity.
_BITS = {"bfloat16": ("<u2", 0x7F80), "float16": ("<u2", 0x7C00), "float32": ("<u4", 0x7F80_0000)}


def all_finite(data: bytes | memoryview, dtype: Dtype) -> bool:
    integer, exponent = _BITS[dtype]
    return not (np.frombuffer(data, integer) & exponent == exponent).any()
