"""Runs the pooling routes in process, with real tokenizers and an engine that makes numbers up."""

import asyncio
import itertools
from types import SimpleNamespace

import httpx
import numpy as np
from msgspec.structs import replace
from starlette.routing import Router

from headrace.checkpoint.model_config import read_model_config
from headrace.checkpoint.pooling.config import PoolingConfig
from headrace.config.server_config import ServerConfig
from headrace.frontend.api.pooling.routes import pooling_routes
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.defaults import read_defaults
from headrace.frontend.served_models import ServedModels
from headrace.frontend.text.tokenizer import Tokenizer
from headrace.ipc.scheduler_messages import Output

MAX_LENGTH = 64
EMBEDS = {"task": "embed", "size": 8, "mode": "mean", "activation": "normalize"}
SCORES = {"task": "classify", "size": 1, "mode": "cls", "activation": "sigmoid", "labels": ("yes",)}


def made_up(tokens, size):
    """Returns the numbers that `FakeEngine` gives for a prompt."""
    return np.random.default_rng(tokens).standard_normal(size, np.float32)


class FakeEngine:
    """Stands in for `EngineClient`. It answers each request at once, unless `holds` is set."""

    def __init__(self, size, max_length=MAX_LENGTH):
        self.info = SimpleNamespace(max_model_len=max_length, device="cpu")
        self.replicas, self.unsent = [None], set()
        self.mint_id = itertools.count().__next__
        self.submitted, self.open, self.holds = [], {}, False
        self._size = size

    def require_capacity(self):
        pass

    def submit(self, request, listener):
        self.submitted.append(request)
        self.open[request.id] = request, listener
        if not self.holds:
            asyncio.get_running_loop().call_soon(self.answer, request.id)

    def abort(self, ids):
        for id in ids:
            del self.open[id]

    def answer(self, id, **fields):
        if id in self.open:
            request, listener = self.open.pop(id)
            values = made_up(request.prompt, request.pooling.dimensions or self._size)
            fields = {"finish_reason": "stop", "pooled": values.tobytes()} | fields
            listener.receive(Output(id, 0, []))
            listener.receive(Output(id, 0, [], **fields))


class InProcess:
    """One model's routes. It has the tokenizer in `folder`, and `pooling` describes the rest."""

    def __init__(self, folder, pooling, max_length=MAX_LENGTH, model_type=None, **flags):
        model, config = read_model_config(folder), ServerConfig(model="pooler", **flags)
        pooling = PoolingConfig(**pooling)
        model = replace(model, pooling=pooling, model_type=model_type or model.model_type)
        self.engine = FakeEngine(pooling.size, max_length)
        tokenizer = Tokenizer(folder, model.vocab_size, config)
        self.processor = InputProcessor(
            model, tokenizer, read_defaults(folder), config, self.engine
        )
        self.app = Router(pooling_routes(ServedModels([self.processor])))

    async def post(self, path, **body):
        transport = httpx.ASGITransport(self.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://in-process") as http:
            return await http.post(path, json=body)

    def ask(self, path, **body):
        """Returns the JSON of a reply that must succeed."""
        self.engine.submitted.clear()
        reply = asyncio.run(self.post(path, **body))
        assert reply.status_code == 200, reply.text
        return reply.json()

    def prompts(self, path, **body):
        """Returns the token ids that the engine gets for a request."""
        self.ask(path, **body)
        return [request.prompt for request in self.engine.submitted]

    def refusal(self, path, **body):
        """Returns the error of a request that must get a 400, and of which nothing may run."""
        self.engine.submitted.clear()
        reply = asyncio.run(self.post(path, **body))
        assert (reply.status_code, self.engine.submitted) == (400, []), reply.text
        return reply.json()["error"]
