"""Builds the messages that `Client` and `AsyncClient` send, from their callers' arguments.

Each message is a deep copy that the server is sure to be able to decode. A value of the wrong type
raises an `InvalidRequestError` that names its field. Ranges are checked later, by the frontend.
Each message's `call` is 0 until `Connection` numbers it.
"""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any, Literal, Protocol, TypedDict, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from headrace.client.images import with_image_files
from headrace.errors import InvalidRequestError
from headrace.ipc.client_messages import (
    AdapterCall,
    Detokenize,
    Generate,
    PauseCall,
    Pool,
    Tokenize,
)
from headrace.params import (
    Chat,
    Prompt,
    PromptEmbeds,
    ReasoningEffort,
    SamplingParams,
    StructuredOutputs,
    ToolChoice,
)
from headrace.pooling import PoolingInput, PoolingParams, PoolingTask


class Array(Protocol):
    """A numpy array or a torch tensor."""

    def tolist(self) -> Any: ...


class ChatOptions(TypedDict, total=False):
    """The fields of `Chat` that `chat` takes as keywords."""

    tools: list[dict[str, Any]] | None
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    reasoning_effort: ReasoningEffort | None
    chat_template_kwargs: dict[str, Any] | None
    mm_processor_kwargs: dict[str, Any] | None


class PoolingOptions(TypedDict, total=False):
    """The keywords of a call to a pooling model: its name, and the fields of `PoolingParams`."""

    model: str | None
    dimensions: int | None
    use_activation: bool | None
    prompt_name: str | None
    input_type: str | None
    instruction: str | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None
    priority: int
    cache_salt: str | None


Texts = str | Sequence[str] | Iterator[str]
TokenIds = Sequence[int] | Array
PromptLike = str | TokenIds | Chat | PromptEmbeds
Prompts = PromptLike | Sequence[PromptLike] | Iterator[PromptLike]
Params = SamplingParams | Sequence[SamplingParams] | None
Messages = Sequence[dict[str, Any]]
S = TypeVar("S", bound=Struct)

# What msgspec raises for a value that cannot be encoded, or that has the wrong type.
_UNSENDABLE = (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError)


def generate(
    prompts: Prompts, params: Params, *, stream: bool, model: str | None = None
) -> Generate:
    """Builds the message for one prompt or many, with shared or per-prompt parameters."""
    batch = [_copy_prompt(prompt) for prompt in _as_batch(prompts)]
    if model is not None:
        model = _copy(model, str, "model")
    if isinstance(params, list | tuple):
        if len(params) != len(batch):
            raise InvalidRequestError(
                f"params has {len(params)} entries for {len(batch)} prompts", "params"
            )
        return Generate(0, batch, [_copy_params(each) for each in params], stream, model)
    return Generate(
        0, batch, [_copy_params(SamplingParams() if params is None else params)], stream, model
    )


def chat(
    messages: Messages,
    params: SamplingParams | None,
    options: ChatOptions,
    model: str | None = None,
) -> Generate:
    """Builds the message that asks for a single reply to a conversation."""
    prompt = Chat(_copy(with_image_files(messages), list[dict[str, Any]], "messages"), **options)
    message = generate(prompt, params, stream=False, model=model)
    if message.params[0].n > 1:
        raise InvalidRequestError(
            "chat returns one reply, so n must be 1; use generate(Chat(messages), params)", "n"
        )
    return message


def pool(
    task: PoolingTask,
    inputs: Prompts,
    queries: Texts | None,
    return_token_ids: bool,
    options: PoolingOptions,
) -> Pool:
    """Builds the message for one input or many."""
    fields: dict[str, Any] = dict(options)
    model = fields.pop("model", None)
    params = _copy_struct(PoolingParams(**fields))
    message = _copy_struct(Pool(0, task, [], None, params, return_token_ids, model))
    if queries is None:
        message.inputs = _copy(_as_batch(inputs, "input"), list[PoolingInput], "input")
    else:
        message.queries = _copy(_as_batch(queries, "queries"), list[str], "queries")
        message.inputs = _copy(_as_batch(inputs, "documents"), list[str], "documents")
    return message


def tokenize(
    prompt: PromptLike, add_special_tokens: bool, truncate: int | None, model: str | None = None
) -> Tokenize:
    return _copy_struct(Tokenize(0, _copy_prompt(prompt), add_special_tokens, truncate, model))


def detokenize(
    token_ids: TokenIds, skip_special_tokens: bool, model: str | None = None
) -> Detokenize:
    ids = _copy(token_ids, list[int], "token_ids")
    return _copy_struct(Detokenize(0, ids, skip_special_tokens, model))


def pause_call(action: Any, model: str | None, **arguments: Any) -> PauseCall:
    return _copy_struct(PauseCall(0, action, model, **arguments))


def adapter_call(
    name: str, path: str | os.PathLike[str] | None, replace: bool, model: str | None
) -> AdapterCall:
    """Builds the message. A folder on this machine is named from the root, for the server."""
    if isinstance(path, str | os.PathLike):
        path = os.path.abspath(path) if os.path.isdir(path) else os.fspath(path)
    return _copy_struct(AdapterCall(0, name, path, replace, model))


def _as_batch(prompts: Any, name: str = "prompt") -> Sequence[Any]:
    """Returns the argument as a sequence of prompts. A flat list of numbers is one prompt."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    elif isinstance(prompts, Iterator | range):
        prompts = list(prompts)
    if not isinstance(prompts, list | tuple):
        return [prompts]
    if not prompts:
        raise InvalidRequestError(f"{name} is an empty list", name)
    first = prompts[0]
    is_token_ids = isinstance(first, Number) or getattr(first, "ndim", None) == 0
    return [prompts] if is_token_ids else prompts


def _copy_prompt(prompt: object) -> Prompt:
    """Returns a checked copy of one prompt, with any array of token ids turned into a list."""
    copy: Prompt
    if isinstance(prompt, Chat):
        copy = _copy_struct(replace(prompt, messages=with_image_files(prompt.messages)))
    elif isinstance(prompt, PromptEmbeds):
        copy = _copy_struct(prompt)
    elif isinstance(prompt, str):
        copy = _copy(prompt, str, "prompt")
    elif isinstance(prompt, list | tuple | range) or hasattr(prompt, "tolist"):
        copy = _copy(prompt, list[int], "prompt")
    else:
        raise InvalidRequestError(
            "prompt must be text, token ids, Chat(messages) or PromptEmbeds(data), "
            f"not {type(prompt).__name__}",
            "prompt",
        )
    return copy


def _copy_params(params: object) -> SamplingParams:
    """Returns a checked copy of the parameters, with a class given as `json` made a schema."""
    if not isinstance(params, SamplingParams):
        kind = type(params).__name__
        raise InvalidRequestError(f"params must be SamplingParams, not {kind}", "params")
    constraint = params.structured_outputs
    if isinstance(constraint, StructuredOutputs) and isinstance(constraint.json, type):
        constraint = replace(constraint, json=_json_schema(constraint.json))
        params = replace(params, structured_outputs=constraint)
    return _copy_struct(params)


def _json_schema(model: type) -> Any:
    """Returns the JSON schema of a pydantic model, a msgspec Struct or a dataclass."""
    try:
        if hasattr(model, "model_json_schema"):
            return model.model_json_schema()
        if issubclass(model, Struct) or dataclasses.is_dataclass(model):
            return msgspec.json.schema(model)
        reason = "it is not a msgspec Struct, a dataclass or a pydantic model"
    except Exception as error:  # Naming pydantic's exceptions would mean importing pydantic.
        reason = str(error)
    raise InvalidRequestError(
        f"structured_outputs.json: {model.__name__} gives no JSON schema: {reason}",
        "structured_outputs",
    )


def _copy_struct(struct: S) -> S:
    """Like `_copy`, but for a whole struct. An error names the field at fault."""
    try:
        return msgspec.msgpack.decode(_encode(struct), type=type(struct))
    except _UNSENDABLE:
        # An encoder's error has no path, so try each field to find the one at fault.
        for field in msgspec.structs.fields(struct):
            _copy(getattr(struct, field.name), field.type, field.name)
        raise


def _copy(value: Any, expected_type: Any, name: str) -> Any:
    """Copies a value by encoding and decoding it, which checks its type as the server will."""
    try:
        return msgspec.msgpack.decode(_encode(value), type=expected_type)
    except _UNSENDABLE as error:
        reason = str(error).replace("`$", f"`{name}")  # msgspec calls the root value `$`.
        if isinstance(error, OverflowError):
            reason = "an integer does not fit in 64 bits"
        raise InvalidRequestError(f"{name} is not valid: {reason}", name) from None


def _encode(value: Any) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_to_builtin)


def _to_builtin(value: Any) -> Any:
    """Converts a value that msgspec cannot encode, such as a numpy scalar, to a built-in type."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    if isinstance(value, str):
        return str.__str__(value)  # msgspec cannot encode a subclass of str.
    raise TypeError(f"a {type(value).__name__} cannot be sent")
