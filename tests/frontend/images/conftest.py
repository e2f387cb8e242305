"""Fixtures that prepare chats with images in process, with no engine behind them."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from headrace.checkpoint.model_config import read_model_config
from headrace.config.server_config import ServerConfig
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.defaults import read_defaults
from headrace.frontend.text.tokenizer import Tokenizer
from headrace.params import Chat, SamplingParams
from tests.support.checkpoints import smol_folder
from tests.support.image_files import SEEING


class Preparer:
    """An `InputProcessor` for a model with this tower."""

    def __init__(self, tokenizer, vision=SEEING, context=4096, **flags):
        model = replace(read_model_config(smol_folder()), vision=vision)
        info = SimpleNamespace(max_model_len=context)
        engine = SimpleNamespace(info=info, require_capacity=lambda: None)
        defaults, config = read_defaults(smol_folder()), ServerConfig(**flags)
        self.processor = InputProcessor(model, tokenizer, defaults, config, engine)

    async def prepare(self, chat, **params):
        """Returns the job for a `Chat`, or for the parts of one user's message."""
        if not isinstance(chat, Chat):
            chat = Chat([{"role": "user", "content": chat}])
        [job] = await self.processor.prepare([chat], [SamplingParams(**params)])
        return job

    def __call__(self, chat, **params):
        return asyncio.run(self.prepare(chat, **params))


@pytest.fixture(scope="session")
def preparer():
    """Makes a `Preparer`, by default with SmolLM2's tokenizer."""
    smol = Tokenizer(smol_folder(), 0, ServerConfig())
    return lambda tokenizer=smol, **options: Preparer(tokenizer, **options)
