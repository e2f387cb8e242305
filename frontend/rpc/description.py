"""Answers a `Describe`, with which `LLM` learns what only the server knows of its model."""

from headrace.frontend.input_processor import InputProcessor
from headrace.ipc.client_messages import Describe, Description
from headrace.params import NEUTRAL_SAMPLING, SamplingParams


def describe(processor: InputProcessor, message: Describe) -> Description:
    info, defaults = processor.engine.info, processor.defaults
    params = SamplingParams(**{name: getattr(defaults, name) for name in NEUTRAL_SAMPLING})
    if defaults.max_new_tokens is not None:
        params.max_tokens = defaults.max_new_tokens
    return Description(
        message.call,
        info.dtype,
        info.max_model_len,
        params,
        processor.tokenizer.folder,
        processor.tokenizer.template.default_source,
        processor.vocabulary.names if message.token_names else [],
    )
