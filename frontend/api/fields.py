"""Decodes a JSON request body one field at a time, so that each error can name its field.

A null field counts as absent. frontend/inputs/unknown_fields.py says what becomes of a field that a
route does not read.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from headrace.errors import InvalidRequestError
from headrace.frontend.api.replies import shortened
from headrace.frontend.inputs.decoding import UNDECODABLE, decode_json
from headrace.frontend.inputs.unknown_fields import (
    GENERATION_FIELDS,
    holds_structs,
    known_fields,
    log_ignored,
    require_off,
)
from headrace.params import SamplingParams

Decoders = Mapping[str, msgspec.json.Decoder[Any]]
S = TypeVar("S", bound=msgspec.Struct)

_ANY = msgspec.json.Decoder()
_NULL = msgspec.Raw(b"null")


def decoders_for(struct: type[msgspec.Struct]) -> Decoders:
    """Returns a JSON decoder for each of the struct's fields, by name."""
    return {
        field.name: msgspec.json.Decoder(field.type) for field in msgspec.structs.fields(struct)
    }


def read_fields(
    body: bytes,
    decoders: Decoders,
    neutral: Mapping[str, object],
    unsupported: Mapping[str, object] = GENERATION_FIELDS,
) -> dict[str, Any]:
    """Returns the body's fields, each decoded by its entry in `decoders`.

    `neutral` maps fields that this route lacks to the value that leaves their feature off. Such a
    field is accepted with only that value, and is left out of the result. The same holds for a
    field in `unsupported`, unless it has a decoder. Any other field is ignored.
    """
    try:
        # Some editors start a file with a byte order mark.
        members = decode_json(body.removeprefix(b"\xef\xbb\xbf"), dict[str, msgspec.Raw])
    except UNDECODABLE as error:
        raise InvalidRequestError(f"the body must be a JSON object: {error}") from None
    values, ignored = {}, []
    for name, raw in members.items():
        if raw == _NULL:
            continue
        if name in neutral:
            require_off(name, _decode_field(name, raw, _ANY), neutral[name])
        elif name in decoders:
            values[name] = _decode_field(name, raw, decoders[name])
        elif name in unsupported:
            require_off(name, _decode_field(name, raw, _ANY), unsupported[name])
        else:
            ignored.append(name)
    log_ignored(ignored)
    return values


def pop_struct(values: dict[str, Any], struct: type[S]) -> S:
    """Removes the struct's fields from `values`, and returns the struct built from them."""
    return struct(**{name: values.pop(name) for name in struct.__struct_fields__ & values.keys()})


def sampling_params(**values: Any) -> SamplingParams:
    """Returns a body's parameters. The penalties that it leaves out get the model's defaults."""
    unset: dict[str, Any] = {"frequency_penalty": None, "presence_penalty": None}
    return SamplingParams(**(unset | values))


def require(values: Mapping[str, Any], *names: str) -> None:
    """Refuses the request if any of these fields is absent."""
    for name in names:
        if name not in values:
            raise InvalidRequestError(f"{name} is required", name)


@contextmanager
def renaming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Rewrites an `InvalidRequestError` from the block to use the route's own field names.

    `names` maps each internal name, such as "max_tokens", to the name that the client used.
    """
    try:
        yield
    except InvalidRequestError as error:
        message = shortened(str(error))
        for internal, public in names.items():
            # A message names its field first, or in the advice to "lower max_tokens".
            message = re.sub(rf"^{internal}\b|(?<=lower ){internal}\b", public, message)
        param = error.param and names.get(error.param, error.param)
        raise InvalidRequestError(message, param, error.code) from None


def _decode_field(name: str, raw: msgspec.Raw, decoder: msgspec.json.Decoder[Any]) -> Any:
    kind: Any = decoder.type
    try:
        if not holds_structs(kind):
            return decoder.decode(raw)
        value = known_fields(_ANY.decode(raw), kind, name)
        return msgspec.convert(value, kind, strict=decoder.strict)
    except InvalidRequestError:
        raise
    except UNDECODABLE as error:
        raise InvalidRequestError(f"{name} is not valid: {error}", name) from None
