"""Runs a decoder on a step's prefill chunks, for a pooling model.

It uses the same rows, KV cache and forward graphs as text generation, and so has chunked prefill
and prefix caching. It has no LM head, no sampler and no graphs for decodes.
"""

from collections import deque

import numpy as np

from headrace.checkpoint.tensor_names import text_name
from headrace.config.server_config import ServerConfig
from headrace.ipc.worker_messages import Step
from headrace.worker.models.decoder import Decoder
from headrace.worker.sleep.sleeper import Sleeper
from headrace.worker.state.arena import Arena
from headrace.worker.state.cache_memory import CacheMemory, Part, measure
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.layout import Layout
from headrace.worker.state.paging import Paging
from headrace.worker.state.staging import Staging
from headrace.worker.step.forward import ForwardPass
from headrace.worker.step.graphs import prefill_sizes


def decoder_name(stored: str) -> str | None:
    """Is `text_name`, but also takes the checkpoint of a bare decoder, which lacks "model."."""
    name = text_name(stored)
    if name is None or name.startswith(("model.", "lm_head.", "score.")):
        return name
    return f"model.{name}"


class DecoderPass:
    """Holds a decoder, its rows, its KV cache and the graphs of its forward pass."""

    memory: CacheMemory
    """`allocate` adds this, once start-up knows how much memory is left."""

    def __init__(self, model: Decoder, config: ServerConfig, capacity: Capacity) -> None:
        assert model.config.pooling is not None
        self.model, groups = model, model.config.groups
        self._all_tokens = model.config.pooling.mode != "lasttoken"
        self._arena = arena = Arena(capacity, 1, len(groups), model.device)
        sizes = prefill_sizes(capacity.largest_step)
        self._forward = forward = ForwardPass(model, config, arena.rows, arena.order, [], sizes)
        self.hidden, self.graphs = forward.hidden, list(forward.graphs.values())
        tensors = zip(forward.cache.pools, arena.rows.block_tables, strict=True)
        self._parts = [Part(pool, *each) for pool, each in enumerate(tensors)]
        self.sizes = measure(self._parts, [group.window for group in groups], forward.states)
        # The device may still be reading the previous step's writes, but no earlier ones.
        self._stagings = deque(Staging(arena) for _ in range(2))

    def allocate(self, paging: Paging, sleeper: Sleeper | None = None) -> None:
        """Gives the KV cache and any recurrent state their memory, before graphs are captured."""
        self.memory = CacheMemory(paging, self.sizes, self._parts, sleeper)
        self._forward.cache.bind(self.memory.pools)
        if self.sizes.state:
            self._forward.states.bind(self.memory.states())

    def stage(self, step: Step) -> None:
        """Writes the step's new rows, new blocks and slots to the arena."""
        self._stagings.rotate()
        staging, rows = self._stagings[0], self._arena.rows
        staging.begin()
        for admission in step.admissions:
            staging.write_many(rows.tokens, admission.row, np.array(admission.tokens, np.int32))
            staging.write(rows.kv_length, admission.row, admission.kv_length)
            if admission.snapshot:
                self._forward.states.restore(admission.row, admission.snapshot)
        for new in step.new_blocks:
            self.memory.add_blocks(new, staging)
        staging.write_step(Layout(step.rows, step.query_lens))
        self.model.ops.apply_writes(self._arena.words, staging.finish())

    def run(self, step: Step) -> None:
        """Launches the pass. Only the tokens that are pooled are sure to get their hidden state."""
        self.stage(step)
        self._forward.run(sum(step.query_lens), prefills=True, all_tokens=self._all_tokens)
        for slot, snapshot in step.saves.items():
            self._forward.states.save(step.rows[slot], snapshot)
