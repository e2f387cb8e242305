"""Parses the body of POST /v1/completions into prompts and their `SamplingParams`.

A field that could change the reply is either applied or refused by name, never dropped.
"""

from typing import Any

import msgspec

from headrace.errors import InvalidRequestError
from headrace.frontend.api.fields import pop_struct, read_fields, sampling_params
from headrace.frontend.api.openai.shared_fields import (
    SharedOptions,
    apply_shared,
    openai_decoders,
)
from headrace.frontend.inputs.fill_in_middle import FillInMiddle
from headrace.frontend.inputs.unknown_fields import CHAT_FIELDS, GENERATION_FIELDS
from headrace.frontend.limits.sizes import BODY
from headrace.params import Prompt, PromptEmbeds


class CompletionOptions(SharedOptions):
    """The body's fields, other than those of `SamplingParams`."""

    prompt: str | list[int | str | list[int]] | None = None
    prompt_embeds: Any = None
    suffix: str = ""


_DECODERS = openai_decoders(CompletionOptions)
_UNSUPPORTED = {name: off for name, off in GENERATION_FIELDS.items() if name not in CHAT_FIELDS}


class CompletionRequest:
    """Holds a parsed body. An error about an invalid grammar names the field `grammar_field`."""

    def __init__(self, body: bytes) -> None:
        values = read_fields(body, _DECODERS, {}, _UNSUPPORTED)
        self.options = options = pop_struct(values, CompletionOptions)
        self.params = params = sampling_params(**values)
        self.prompts = _prompts(options)
        self.grammar_field = apply_shared(options, params)
        self.prompt_logprobs = params.prompt_logprobs
        """This is `prompt_logprobs` as the client sent it.

        With `echo`, `logprobs` also applies to the prompt, so the value in `params` may be higher.
        """
        if params.echo and params.logprobs is not None and (self.prompt_logprobs or 0) >= 0:
            params.prompt_logprobs = max(params.logprobs, self.prompt_logprobs or 0)

    def apply_suffix(self, format: FillInMiddle | None) -> None:
        """Rewrites each prompt to ask for the text that comes between it and `suffix`."""
        params = self.params
        texts = [prompt for prompt in self.prompts if isinstance(prompt, str)]
        if format is None:
            problem = "needs fill-in-the-middle tokens, which this model's tokenizer lacks"
        elif len(texts) < len(self.prompts):
            problem = "needs a prompt that is text"
        elif params.echo or params.truncate_prompt_tokens is not None:
            problem = "cannot be combined with echo or truncate_prompt_tokens"
        elif len(self.options.suffix) * len(texts) > BODY.size:
            problem = f"is repeated for each prompt, and may come to {BODY.size} characters in all"
        else:
            self.prompts = [format.prompt(text, self.options.suffix) for text in texts]
            params.stop_token_ids = [*(params.stop_token_ids or ()), *format.stop_token_ids]
            return
        raise InvalidRequestError(f"suffix {problem}", "suffix")


def _prompts(options: CompletionOptions) -> list[Prompt]:
    """Returns the list of prompts. `prompt` may be a text, token ids, or a list of either."""
    prompt: Any = options.prompt
    if options.prompt_embeds is not None:
        if prompt:
            raise InvalidRequestError("give prompt or prompt_embeds, not both", "prompt_embeds")
        return _decode_embeds(options.prompt_embeds)
    if prompt is None:
        raise InvalidRequestError("prompt is required", "prompt")
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise InvalidRequestError("prompt mixes token ids with whole prompts", "prompt")
    return [prompt] if int in kinds else list(prompt)


def _decode_embeds(encoded: object) -> list[Prompt]:
    """Returns a prompt for each base64-encoded safetensors file in `prompt_embeds`."""
    try:
        files = msgspec.convert(encoded if isinstance(encoded, list) else [encoded], list[bytes])
    except msgspec.ValidationError as error:
        raise InvalidRequestError(
            f"prompt_embeds must be safetensors in base64, or a list of such: {error}",
            "prompt_embeds",
        ) from None
    return [PromptEmbeds(data) for data in files]
