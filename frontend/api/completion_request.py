"""The body of POST /v1/completions. A field is applied or refused by name, never dropped."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.api.fields import decoders_for, read_fields
from headrace.params import Prompt, PromptEmbeds, SamplingParams, StructuredOutputs


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any] | bool
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class CompletionOptions(Struct):
    """The fields that are not `SamplingParams`."""

    model: str | None = None
    prompt: str | list[int | str | list[int]] | None = None
    prompt_embeds: Any = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    best_of: int = 1


# Features that we lack, with the value that asks for nothing.
_NEUTRAL = {
    "suffix": "",
    "use_beam_search": False,
    "length_penalty": 1.0,
    "spaces_between_special_tokens": True,
}
_DECODERS = {
    **decoders_for(CompletionOptions),
    **decoders_for(SamplingParams),
    **{name: msgspec.json.Decoder(type(value)) for name, value in _NEUTRAL.items()},
    # Some gateways send "true" for true.
    "stream_options": msgspec.json.Decoder(StreamOptions, strict=False),
}


class CompletionRequest:
    def __init__(self, body: bytes) -> None:
        values = read_fields(body, _DECODERS)
        for name, neutral in _NEUTRAL.items():
            if values.pop(name, neutral) != neutral:
                raise InvalidRequestError(f"{name} is not supported", name)
        own = {
            name: values.pop(name) for name in CompletionOptions.__struct_fields__ & values.keys()
        }
        self.options = options = CompletionOptions(**own)
        self.params = params = SamplingParams(**values)
        self.prompts = _prompts(options)
        if options.best_of not in (1, params.n):
            raise InvalidRequestError("best_of is not supported, unless it equals n", "best_of")

        self.grammar_field = "structured_outputs"
        if (constraint := _constraint(options.response_format)) is not None:
            if params.structured_outputs is not None:
                raise InvalidRequestError(
                    "response_format cannot be combined with structured_outputs", "response_format"
                )
            params.structured_outputs, self.grammar_field = constraint, "response_format"

        self.prompt_logprobs = params.prompt_logprobs
        """As asked for; `params` may ask for more, since an echo is scored too."""
        if params.echo and params.logprobs is not None and (self.prompt_logprobs or 0) >= 0:
            params.prompt_logprobs = max(params.logprobs, self.prompt_logprobs or 0)


def _prompts(options: CompletionOptions) -> list[Prompt]:
    prompt: Any = options.prompt
    if options.prompt_embeds is not None:
        if prompt:
            raise InvalidRequestError("give prompt or prompt_embeds, not both", "prompt_embeds")
        return _embeds(options.prompt_embeds)
    if prompt is None:
        raise InvalidRequestError("prompt is required", "prompt")
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise InvalidRequestError("prompt mixes token ids with whole prompts", "prompt")
    return [prompt] if int in kinds else list(prompt)


def _embeds(given: object) -> list[Prompt]:
    try:
        files = msgspec.convert(given if isinstance(given, list) else [given], list[bytes])
    except msgspec.ValidationError as error:
        raise InvalidRequestError(
            f"prompt_embeds must be safetensors in base64, or a list of such: {error}",
            "prompt_embeds",
        ) from None
    return [PromptEmbeds(data) for data in files]


def _constraint(format: ResponseFormat | None) -> StructuredOutputs | None:
    if format is None:
        return None
    if (format.type == "json_schema") != (format.json_schema is not None):
        raise InvalidRequestError(
            "response_format needs json_schema if its type is json_schema, and only then",
            "response_format",
        )
    if format.json_schema is not None:
        return StructuredOutputs(json=format.json_schema.schema)
    return StructuredOutputs(json_object=True) if format.type == "json_object" else None
