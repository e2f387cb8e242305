"""Handles POST /tokenize, POST /detokenize and GET /tokenizer_info, with vLLM's fields."""

from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.api.fields import (
    decoders_for,
    pop_struct,
    read_fields,
    renaming_fields,
    require,
)
from headrace.frontend.api.replies import Reply, json_reply
from headrace.frontend.api.whole_reply import ReplyBody, WholeReply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.unknown_fields import PROMPT_FIELDS
from headrace.frontend.limits.offload import offload
from headrace.params import Chat


class TokenizeOptions(Struct):
    """The fields of /tokenize, other than those of a `Chat`."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeOptions(Struct):
    """The body of /detokenize."""

    tokens: list[int]
    model: str | None = None
    skip_special_tokens: bool = False


_TOKENIZE = {**decoders_for(TokenizeOptions), **decoders_for(Chat)}
_DETOKENIZE = decoders_for(DetokenizeOptions)


async def tokenize(processor: InputProcessor, body: bytes) -> Reply:
    """Tokenizes `prompt`, or `messages` as the chat template renders them."""
    values = await offload(read_fields, body, _TOKENIZE, {}, PROMPT_FIELDS)
    options = pop_struct(values, TokenizeOptions)
    processor.catalog.choose(options.model)  # Refuses an unknown model.
    if options.prompt is None and "messages" not in values:
        raise InvalidRequestError("prompt or messages is required", "prompt")
    if options.prompt is not None and values:
        name = next(iter(values))
        raise InvalidRequestError(f"{name} is for a chat, and cannot be combined with prompt", name)
    if options.prompt is None and options.add_special_tokens:
        name = "add_special_tokens"
        raise InvalidRequestError(f"{name} must be false for a chat: its template adds them", name)
    prompt = Chat(**values) if options.prompt is None else options.prompt
    tokens = await processor.tokenize(prompt, options.add_special_tokens is not False, None)
    names = processor.vocabulary.names

    def describe() -> dict[str, object]:
        return {
            "count": len(tokens),
            "max_model_len": processor.engine.info.max_model_len,
            "tokens": tokens,
            "token_strs": [names[token] for token in tokens] if options.return_token_strs else None,
        }

    return WholeReply(processor, lambda _: offload(describe, size=len(tokens) // 4))


async def detokenize(processor: InputProcessor, body: bytes) -> Reply:
    values = await offload(read_fields, body, _DETOKENIZE, {}, {})
    require(values, "tokens")
    options = DetokenizeOptions(**values)
    processor.catalog.choose(options.model)
    with renaming_fields({"token_ids": "tokens"}):
        text = await processor.detokenize(options.tokens, options.skip_special_tokens)

    async def write(_: ReplyBody) -> object:
        return {"prompt": text}

    return WholeReply(processor, write)


async def tokenizer_info(processor: InputProcessor) -> Reply:
    tokenizer = processor.tokenizer
    return json_reply(
        {
            **tokenizer.named_tokens,
            "chat_template": tokenizer.template.default_source,
            "max_model_len": processor.engine.info.max_model_len,
        }
    )
