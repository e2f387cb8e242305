"""Defines the messages between the client library and the frontend.

A client gives each call a number, `call`, which every reply to it repeats. Any call can be answered
by a `Failure`. The names of these classes and fields travel on the wire, and are public.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace.ipc.weight_messages import Group, TensorInfo, Text
from headrace.params import Prompt, SamplingParams
from headrace.pooling import PoolingInput, PoolingParams, PoolingTask
from headrace.results import Completion

PauseMode = Literal["abort", "wait", "keep"]
"""A pause ends the open requests, waits for them to finish, or keeps them for later."""
SleepLevel = Literal[0, 1, 2]
WakeTag = Literal["weights", "kv_cache", "scheduling"]


class Generate(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: starts generating for one or more prompts.

    The frontend answers with `Pieces` until one is `done`, or with a `Failure`, which ends every
    choice. The choices are numbered through the prompts in order.
    """

    call: int
    prompts: list[Prompt]
    params: list[SamplingParams]
    """This holds either one set of parameters for all prompts, or one for each."""
    stream: bool
    """If this is false, each choice comes whole, as soon as it finishes."""
    model: str | None = None
    """This names a served model or an adapter. None picks the first model that fits the call."""


class Pool(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: asks a pooling model for a row of numbers for each input.

    The frontend answers with `PooledRows` until one is `done`, or with a `Failure`.
    """

    call: int
    task: PoolingTask
    inputs: list[PoolingInput]
    queries: list[str] | None
    """To score or rerank the inputs, this holds either one query for all, or one for each."""
    params: PoolingParams
    return_token_ids: bool = False
    model: str | None = None


class Cancel(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: finishes the open choices of a `Generate` with the reason "abort".

    A `Pool` fails instead. It has no reply of its own, and is ignored if the call is unknown or has
    ended.
    """

    call: int


class Tokenize(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: asks for a prompt's token ids. The frontend answers with `Tokenized`."""

    call: int
    prompt: Prompt
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    model: str | None = None


class Detokenize(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: asks for the text of token ids. The frontend answers with `Detokenized`."""

    call: int
    token_ids: list[int]
    skip_special_tokens: bool = False
    model: str | None = None


class Describe(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: asks about the first model. The frontend answers with `Description`."""

    call: int
    token_names: bool = False


class AskWeights(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: asks for `WeightState`."""

    call: int
    model: str | None = None


class UpdateWeights(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: replaces the weights. `WeightState` answers once every worker has them.

    They come from `folder`, or else the client broadcasts `tensors` to `group`, in this order.
    """

    call: int
    version: Text | None = None
    keep_cache: bool | None = None
    model: str | None = None
    folder: Text | None = None
    group: Group | None = None
    tensors: list[TensorInfo] = []


class PauseCall(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: pauses, sleeps or undoes either. The frontend answers with `PauseState`.

    Each action reads only the fields that the client's method of that name has as arguments.
    """

    call: int
    action: Literal["pause", "resume", "reset_prefix_cache", "sleep", "wake_up", "ask"]
    model: str | None = None
    """None means every model."""
    mode: PauseMode = "abort"
    clear_cache: bool = True
    reset_running_requests: bool = False
    level: SleepLevel = 1
    tags: list[WakeTag] | None = None


class AdapterCall(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: loads an adapter, or unloads it without a `path`. `Done` answers it."""

    call: int
    name: Annotated[str, Meta(min_length=1, max_length=4096)]
    path: Annotated[str, Meta(min_length=1, max_length=4096)] | None
    replace: bool = False
    model: str | None = None


class Ping(Struct, tag=True, forbid_unknown_fields=True):
    """From a client: checks that the frontend is alive. `Pong` answers it at once."""

    call: int


class Pieces(Struct, tag=True):
    """From the frontend: carries what the choices of a `Generate` have produced since the last."""

    call: int
    pieces: list[Completion]
    """This is empty when the frontend only probes whether the client is still there."""
    done: bool
    """Whether every choice has finished, which makes this the call's last reply."""


class PooledRows(Struct, tag=True):
    """From the frontend: carries the rows for the next inputs of a `Pool`, in their order."""

    call: int
    values: bytes
    """These are the rows' numbers, as little-endian float32."""
    prompt_tokens: list[int]
    """This has an entry for each row."""
    prompt_token_ids: list[list[int]] | None
    done: bool
    labels: tuple[str, ...] = ()
    """A classifier's labels come with the last rows."""


class Tokenized(Struct, tag=True):
    """From the frontend: answers `Tokenize`."""

    call: int
    token_ids: list[int]


class Detokenized(Struct, tag=True):
    """From the frontend: answers `Detokenize`."""

    call: int
    text: str


class Description(Struct, tag=True):
    """From the frontend: answers `Describe`."""

    call: int
    dtype: str
    max_model_len: int
    defaults: SamplingParams
    """These come from the model's generation config and the server's flags."""
    tokenizer_folder: str
    chat_template: str | None
    token_names: list[str]
    """If they were asked for, these are the texts by which logprobs name the token ids."""


class WeightState(Struct, tag=True):
    """From the frontend: answers `AskWeights` and `UpdateWeights`."""

    call: int
    version: str
    workers: int
    """A trainer's group needs a rank for each of this many workers."""


class PauseState(Struct, tag=True):
    """From the frontend: answers `PauseCall`, once every worker has done it."""

    call: int
    paused: bool
    sleeping: bool


class Done(Struct, tag=True):
    """From the frontend: answers `AdapterCall`."""

    call: int


class Pong(Struct, tag=True):
    """From the frontend: answers `Ping`."""

    call: int
    model: str
    """The name under which the base model is served."""
    ready: bool
    """Whether a replica is up and the server is taking requests."""


class Failure(Struct, tag=True):
    """From the frontend: ends a call with an error."""

    call: int | None
    """This is None if the client's frame was too malformed to hold a call number."""
    kind: Literal["invalid", "generation", "unavailable", "control"]
    """The kind says whether the client raises `InvalidRequestError`, `GenerationError`,
    `ServerUnavailableError` or `ControlError`.
    """
    message: str
    param: str | None = None
    """For an invalid request, this names the field at fault, if one is."""
    code: str | None = None
    """For an invalid request, this may hold an error code like those of OpenAI's API."""


WeightCall = AskWeights | UpdateWeights
ToFrontend = (
    Generate
    | WeightCall
    | Pool
    | Cancel
    | Tokenize
    | Detokenize
    | Describe
    | PauseCall
    | AdapterCall
    | Ping
)
ToClient = (
    Pieces
    | PooledRows
    | Tokenized
    | Detokenized
    | Description
    | WeightState
    | PauseState
    | Done
    | Pong
    | Failure
)
