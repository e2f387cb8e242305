"""Runs the engine inside the test's own process, which is far quicker than starting a cluster.

`Engine` joins the real input processor, scheduler and runner. Only the socket loops between them
are left out: messages are still encoded and decoded, and the scheduler still plans ahead of the
results. `make_runner` and `run_alone` drive a runner with hand-made steps instead.
"""

import asyncio
import gc
import itertools
import math
from collections import deque
from functools import cached_property
from pathlib import Path
from queue import SimpleQueue

import msgspec
import torch

from headrace.checkpoint.adapter_files import resolve_adapters
from headrace.checkpoint.families.long_rope import with_long_rope
from headrace.checkpoint.model_config import read_model_config
from headrace.checkpoint.model_files import resolve_draft_model
from headrace.config.flags import parse_flags
from headrace.config.limits import BLOCK_SIZE
from headrace.config.server_config import ServerConfig
from headrace.frontend.engine.adapter_refs import AdapterRefs
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.defaults import read_defaults
from headrace.ipc.scheduler_messages import EngineInfo, Submit
from headrace.ipc.worker_messages import (
    Admission,
    CompileGrammar,
    Grow,
    NewBlocks,
    Step,
    TowerLoaded,
)
from headrace.scheduler.cache.blocks import Blocks
from headrace.scheduler.scheduler import Scheduler
from headrace.worker.server import describe, start_grammar_work
from headrace.worker.startup.build import start_runner
from headrace.worker.state.capacity import Capacity
from tests.support.lazy_compiler import LazyCompiler
from tests.support.shared_tokenizers import frontend_tokenizer

DEFAULT_FLAGS = {
    "dtype": "float32",
    "kv_cache_tokens": 4096,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 128,
    "speculative": "none",  # So that a test's baseline has no drafts on a GPU either.
}
_FRONTEND = b""  # The identity by which the scheduler knows its only frontend.


class Engine:
    """Serves the model in `folder`, or its given `model`. The flags are those of `launch`."""

    def __init__(self, folder, model=None, **flags):
        config = parse_flags(DEFAULT_FLAGS | flags | {"model": folder})
        processor_kwargs = (config.mm_processor_kwargs or {}) if config.max_images else None
        model = model or read_model_config(folder, processor_kwargs=processor_kwargs)
        self._model = with_long_rope(model, config.max_model_len)
        self._config = resolve_adapters(config, self._model)
        self._compiler = LazyCompiler(self._model)
        if torch.cuda.is_available():
            gc.collect()  # An earlier engine's CUDA graphs must not be freed during a capture.
        draft = resolve_draft_model(config, self._model)
        self.runner, capacity = start_runner(self._config, self._model, self._compiler, draft)
        self.runner.grammars.wait_seconds = 60  # A busy machine must not make a mask late.
        self._ready_masks = SimpleQueue()
        ready = describe(self.runner, capacity, self._config)
        self.scheduler = Scheduler(ready)
        if ready.tower:
            self.scheduler.tower_loaded(TowerLoaded())  # The first picture's step will load it.
        if ready.device == "cpu":
            # A model that runs on torch has just given torch every core, for later tests too. Its
            # threads would spend most of their time waiting for each other, on cores that are busy.
            torch.set_num_threads(1)
        info = EngineInfo(
            ready.device, ready.dtype, ready.max_model_len, self.scheduler.cache.tokens, []
        )
        self._client = _DirectClient(self.scheduler, self.runner, info)
        self.info = info
        self._planned = deque()  # Steps and transfers that the runner has yet to start.
        self.answers = SimpleQueue()  # About the transfers.

    def generate(self, prompts, params):
        """Returns the completions that `Client.generate` would, for a list of prompts."""
        return asyncio.run(self._generate(prompts, params))

    def tokenize(self, prompt):
        return asyncio.run(self._processor.tokenize(prompt, True, None))

    def stats(self):
        return self.scheduler.stats()

    def run(self, prompts, sampling, spans=None, adapter=None):
        """Returns the scheduler's outputs for each list of token ids. It needs no tokenizer."""
        outputs = {self._client.mint_id(): [] for _ in prompts}
        for index, (request_id, prompt) in enumerate(zip(outputs, prompts, strict=True)):
            own_spans = spans[index] if spans else []
            submit = Submit(request_id, prompt, sampling, spans=own_spans, adapter=adapter)
            self.scheduler.add(_FRONTEND, submit)
        while self._advance():
            pass
        for output in self.scheduler.take_outputs()[_FRONTEND]:
            assert output.error is None
            outputs[output.id].append(output)
        return list(outputs.values())

    @cached_property
    def _processor(self):
        folder = Path(self._model.folder)
        tokenizer = frontend_tokenizer(folder, self._model.vocab_size, self._config)
        defaults = read_defaults(folder)
        return InputProcessor(self._model, tokenizer, defaults, self._config, self._client)

    async def _generate(self, prompts, params):
        params = params if isinstance(params, list) else [params]
        jobs = await self._processor.prepare(prompts, params)
        completions = asyncio.create_task(self._processor.run(jobs))
        # The steps that were planned for a request outlive it, so run until none is left.
        while self._advance() or not completions.done():
            for output in self.scheduler.take_outputs().get(_FRONTEND, ()):
                self._client.deliver(_over_the_wire(output))
            await asyncio.sleep(0)
        return completions.result()

    @torch.inference_mode()
    def _advance(self):
        """Runs one step and commits the results that it yields. Returns False if all is idle."""
        host = self.scheduler.cache.host
        for work in self.scheduler.grammars.take_messages():
            answers = SimpleQueue() if isinstance(work, CompileGrammar) else self._ready_masks
            start_grammar_work(_over_the_wire(work), self.runner, self._compiler, answers.put)
            if isinstance(work, CompileGrammar):
                self.scheduler.grammar_compiled(answers.get())
        while not self._ready_masks.empty():
            self.scheduler.mask_ready(self._ready_masks.get())
        while not self.answers.empty():
            self.scheduler.transfer_done(_over_the_wire(self.answers.get()))
        while (step := self.scheduler.plan()) is not None:
            self._planned += map(_over_the_wire, [*self.scheduler.take_transfers(), step])
        self._planned += map(_over_the_wire, self.scheduler.take_transfers())
        has_transferred = bool(self._planned)
        while self._planned and not isinstance(self._planned[0], Step):
            self.runner.transfer(transfer := self._planned.popleft(), self.answers.put)
            while isinstance(transfer, Grow) and host.size < min(transfer.units, host.limit):
                self.scheduler.transfer_done(self.answers.get(timeout=120))  # Lest it be too late.
        if not self.scheduler.in_flight:
            if host.copies:
                self.answers.put(self.answers.get(timeout=120))
            elif self.scheduler.grammars.parked():
                self.scheduler.mask_ready(self._ready_masks.get(timeout=120))
            else:
                return has_transferred
            return True
        results = self.runner.run(self._planned.popleft()) if self._planned else self.runner.flush()
        for result in results:
            self.scheduler.commit(_over_the_wire(result))
        return True


class _DirectClient:
    """Stands in for the frontend's `EngineClient`, and calls the scheduler and runner directly."""

    def __init__(self, scheduler, runner, info):
        self.info, self.weight_version, self.unsent = info, None, set()
        self.adapters = AdapterRefs(lambda adapter: runner.adapters.load(_over_the_wire(adapter)))
        self._scheduler = scheduler
        self._ids = itertools.count()
        self._listeners = {}

    def require_capacity(self):
        """Refuses nothing, since the queue has no limit here."""

    def mint_id(self):
        return next(self._ids)

    def submit(self, request, listener, adapter=None):
        self._listeners[request.id] = listener
        self._scheduler.add(_FRONTEND, _over_the_wire(request))

    def abort(self, ids, ending="abort"):
        for request_id in ids:
            del self._listeners[request_id]
        self._scheduler.abort(_FRONTEND, ids)

    def deliver(self, output):
        if output.id in self._listeners:  # A stop string may have ended the request already.
            self._listeners[output.id].receive(output)


def _over_the_wire(message):
    """Returns the message as another process would receive it."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))


def make_runner(folder, **flags):
    return Engine(folder, **flags).runner


def run_alone(runner, prompt, sampling, chunk=128):
    """Runs one request in row 1. Returns its tokens, their logprobs and the prompt's logprobs."""
    blocks = Blocks(describe(runner, Capacity("float32", 1, 1, 1), ServerConfig()), [])
    blocks.claim_row([1])
    count = math.ceil((len(prompt) + sampling.max_tokens) / BLOCK_SIZE)
    scored = sampling.prompt_logprobs is not None
    admissions = [Admission(1, prompt, len(prompt), 0, sampling, scored)]
    tables = [
        NewBlocks(1, pool, 0, [block.place for block in blocks.allocate(pool, count)][::-1])
        for pool in range(len(runner.model.config.groups))
    ]
    steps = []
    for start in range(0, len(prompt), chunk):
        query_len = min(chunk, len(prompt) - start)
        finishing = [0] if start + query_len == len(prompt) else []
        steps.append(Step([1], [query_len], 0, finishing, admissions, tables))
        admissions, tables = [], []
    steps += [Step([1], [1], 1, [], [], [])] * (sampling.max_tokens - 1)
    results = [result for step in steps for result in runner.run(step)] + list(runner.flush())
    assert not any(result.failures for result in results)
    return (
        [token for result in results for token in result.tokens],
        [result.logprobs[0] for result in results if result.logprobs],
        [each for result in results for each in result.prompt_logprobs.get(0, [])],
    )
