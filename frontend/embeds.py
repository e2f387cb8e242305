"""Prompt embeddings, read from safetensors bytes without torch. Only finite values pass."""

import numpy as np
import safetensors

from headrace.config import Dtype
from headrace.errors import InvalidRequestError
from headrace.protocol import Embeds

# With the integer type of the same width and the exponent's bits, all set in NaN and infinity.
_FORMATS: dict[str, tuple[Dtype, str, int]] = {
    "BF16": ("bfloat16", "<u2", 0x7F80),
    "F16": ("float16", "<u2", 0x7C00),
    "F32": ("float32", "<u4", 0x7F80_0000),
}


def read_embeds(data: bytes, hidden_size: int, keep_last: int | None) -> tuple[Embeds, int]:
    """The embeddings, and how many tokens they stand for."""
    try:
        tensors = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise _refusal(f"is not in the safetensors format: {error}") from None
    if len(tensors) != 1:
        raise _refusal(f"must hold one tensor, not {len(tensors)}")
    tensor = tensors[0][1]
    shape = list(tensor["shape"])
    if tensor["dtype"] not in _FORMATS:
        raise _refusal(f"must be bfloat16, float16 or float32, not {tensor['dtype']}")
    if len(shape) != 2 or shape[0] < 1 or shape[1] != hidden_size:
        raise _refusal(f"must have the shape [tokens, {hidden_size}], not {shape}")
    dtype, integer, exponent = _FORMATS[tensor["dtype"]]
    rows = np.frombuffer(tensor["data"], integer).reshape(shape)[-(keep_last or shape[0]) :]
    if (rows & exponent == exponent).any():
        raise _refusal("holds NaN or infinity")
    return Embeds(dtype, rows.tobytes()), len(rows)


def _refusal(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"prompt_embeds {reason}", "prompt_embeds")
