"""Decodes a client's ZeroMQ frame, after checking that it is not too large to decode.

A batch may be larger than an HTTP body, so its prompts and parameters are decoded one by one. The
thread that does so lets the GIL go between them.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.inputs.decoding import UNDECODABLE, field_in
from headrace.frontend.limits.sizes import FRAME, FRAME_PART, check_msgpack
from headrace.ipc.client_messages import Generate, ToFrontend
from headrace.params import Prompt, SamplingParams

_MESSAGE = msgspec.msgpack.Decoder(ToFrontend)
_PROMPT = msgspec.msgpack.Decoder(Prompt)
_PARAMS = msgspec.msgpack.Decoder(SamplingParams)
# Writers put the call number first, so these bytes usually hold it.
_HEAD_BYTES = 64


class _Batch(Struct, tag="Generate", forbid_unknown_fields=True):
    """A `Generate` whose parts are not yet decoded."""

    call: int
    prompts: Annotated[list[Raw], Meta(max_length=FRAME_PART.objects)]
    params: Annotated[list[Raw], Meta(max_length=FRAME_PART.objects)]
    stream: bool
    model: str | None = None


class _Head(Struct):
    """Reads only the call number and the type of a message."""

    call: int
    type: Raw = Raw()


def decode_frame(frame: memoryview) -> ToFrontend:
    """Returns the message in a frame. Blocks for as long as the frame is large."""
    check_msgpack(frame, FRAME)
    if len(frame) > FRAME_PART.objects and _is_batch(frame):
        batch: _Batch = _decode(msgspec.msgpack.Decoder(_Batch), frame, "$", counted=True)
        prompts = _decode_parts(_PROMPT, batch.prompts, "prompts")
        params = _decode_parts(_PARAMS, batch.params, "params")
        return Generate(batch.call, prompts, params, batch.stream, batch.model)
    message: ToFrontend = _decode(_MESSAGE, frame, "$")
    return message


def call_number(frame: memoryview) -> int | None:
    """Returns the call number of an invalid message, or None if even that is unreadable."""
    # Even skipping the values of a frame that is beyond the limits could take seconds.
    _, key, rest = bytes(frame[:_HEAD_BYTES]).partition(b"\xa4call")
    if key and len(frame) > FRAME_PART.objects:
        for length in (1, 2, 3, 5, 9):  # Those of msgpack's integers.
            try:
                return msgspec.msgpack.decode(rest[:length], type=int)
            except UNDECODABLE:
                continue
    try:
        check_msgpack(frame, FRAME)
        return msgspec.msgpack.decode(frame, type=_Head).call
    except UNDECODABLE:
        return None


def _is_batch(frame: memoryview) -> bool:
    try:
        return msgspec.msgpack.decode(frame, type=_Head).type == Raw(b"\xa8Generate")
    except UNDECODABLE:
        return False


def _decode_parts(decoder: msgspec.msgpack.Decoder[Any], parts: list[Raw], field: str) -> list[Any]:
    return [
        _decode(decoder, memoryview(part), f"$.{field}[{index}]")
        for index, part in enumerate(parts)
    ]


def _decode(
    decoder: msgspec.msgpack.Decoder[Any], data: memoryview, path: str, counted: bool = False
) -> Any:
    """Decodes the part of a message at `path`, within `FRAME_PART` unless it is `counted`."""
    if not counted:
        check_msgpack(data, FRAME_PART)
    try:
        return decoder.decode(data)
    except UNDECODABLE as error:
        reason = str(error).replace("`$", f"`{path}")
        raise InvalidRequestError(f"the message is not valid: {reason}", field_in(reason)) from None
