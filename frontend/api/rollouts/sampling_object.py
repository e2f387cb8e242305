"""Reads the `sampling_params` object that both token routes nest in their bodies."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from headrace.errors import InvalidRequestError
from headrace.frontend.api.fields import Decoders, read_fields
from headrace.params import NEUTRAL_SAMPLING


def read_sampling_object(
    raw: Raw, decoders: Decoders, neutral: Mapping[str, object]
) -> dict[str, Any]:
    """Returns the object's fields, as `read_fields` does.

    A parameter that is left out has no effect, whatever the model's generation config says. A
    trainer computes its own logprobs from the parameters that it sent.
    """
    if not (text := bytes(raw)).startswith(b"{"):
        raise InvalidRequestError("sampling_params must be an object", "sampling_params")
    return {**NEUTRAL_SAMPLING, **read_fields(text, decoders, neutral)}
