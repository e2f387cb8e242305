"""Reads a request's prompt embeddings from safetensors bytes, without torch.

Only a single [tokens, hidden_size] tensor of finite values is accepted.
"""

import math
from hashlib import sha256

import safetensors

from headrace.errors import InvalidRequestError
from headrace.frontend.inputs.floats import DTYPES, max_magnitude
from headrace.ipc.payloads import Embeds, Span


def read_embeds(data: bytes, hidden_size: int, keep_last: int | None) -> Span:
    """Returns the embeddings as a span over the whole prompt, truncated to the last `keep_last`."""
    try:
        tensors = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise _invalid(f"is not in the safetensors format: {error}") from None
    if len(tensors) != 1:
        raise _invalid(f"must hold one tensor, not {len(tensors)}")
    tensor = tensors[0][1]
    shape = list(tensor["shape"])
    if tensor["dtype"] not in DTYPES:
        raise _invalid(f"must be bfloat16, float16 or float32, not {tensor['dtype']}")
    if len(shape) != 2 or shape[0] < 1 or shape[1] != hidden_size:
        raise _invalid(f"must have the shape [tokens, {hidden_size}], not {shape}")
    count = min(keep_last or shape[0], shape[0])
    bytes_per_token = len(tensor["data"]) // shape[0]
    embeds = Embeds(DTYPES[tensor["dtype"]], bytes(tensor["data"][-count * bytes_per_token :]))
    if not math.isfinite(max_magnitude(embeds.data, embeds.dtype)):
        raise _invalid("holds NaN or infinity")
    return Span(0, count, sha256(embeds.data).digest(), embeds)


def _invalid(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"prompt_embeds {reason}", "prompt_embeds")
