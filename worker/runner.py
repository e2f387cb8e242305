"""The step loop. The host only ever waits for the step before the one it has just launched."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

from headrace.config import LogprobsMode
from headrace.protocol import Admission, Step, StepResult
from headrace.worker.admission import add_blocks, admit
from headrace.worker.arena import Arena
from headrace.worker.capacity import Capacity
from headrace.worker.flight import Buffers, Flight
from headrace.worker.grammar import GrammarCompiler, Grammars
from headrace.worker.graphs import Graphs, buckets
from headrace.worker.kv_cache import KvCache
from headrace.worker.models.decoder import Decoder
from headrace.worker.prompts import Prompts
from headrace.worker.sampler import Sampler
from headrace.worker.staging import Staging


class Runner:
    def __init__(
        self, model: Decoder, capacity: Capacity, compiler: GrammarCompiler, mode: LogprobsMode
    ) -> None:
        config, device = model.config, model.device
        self.model = model
        self.cache = KvCache(config, 0, device, model.dtype)  # Start-up sizes the real one.
        self.arena = Arena(capacity, config.vocab_size, len(self.cache.groups), device)
        self.hidden = model.norm.weight.new_zeros(capacity.step_tokens, config.hidden_size)
        self.sampler = Sampler(model, self.arena, mode)
        self.prompts = Prompts(model, self.arena.rows)
        self._grammars = Grammars(compiler)
        self._wanted: dict[int, int] = {}  # by row, for those that report logprobs

        sizes = buckets(1, capacity.slots, step=8)
        self.decoding = Graphs(partial(self._forward, has_prefills=False), sizes)
        self.sampling = Graphs(partial(self.sampler.sample, self.hidden), sizes)
        # Larger products run in tiles of 128 tokens, and are often slower at sizes in between.
        sizes = buckets(16, min(capacity.step_tokens, 384), step=16)
        sizes += [size for size in buckets(512, capacity.step_tokens, step=128) if size > 384]
        self.prefilling = Graphs(partial(self._forward, has_prefills=True), sizes)

        self.buffers = deque(Buffers(self.arena, self.sampler) for _ in range(2))
        self._flight: Flight | None = None

    def run(self, step: Step) -> Iterator[StepResult]:
        """Launch a step, and yield each earlier result as soon as that costs the device nothing."""
        flight = self._launch_forward(step)
        if flight.constraints:  # These masks depend on the tokens of the step before.
            yield from self.flush()
            masks = flight.buffers.masks[: len(flight.constraints)]
            flight.grammar_errors = self._grammars.fill_masks(flight.constraints, masks.numpy())
            self.sampler.masks[: len(masks)].copy_(masks, non_blocking=True)
        if flight.draw_slots:
            self.sampling.run(len(flight.draw_slots))
        flight.copy_out(self.sampler)
        yield from self.flush()
        self._flight = flight
        if not self.hidden.is_cuda:  # A CPU has already finished.
            yield from self.flush()

    def flush(self) -> Iterator[StepResult]:
        if flight := self._flight:
            self._flight = None
            yield flight.collect()

    def _launch_forward(self, step: Step) -> Flight:
        self.buffers.rotate()
        buffers, rows = self.buffers[0], self.arena.rows
        staging = buffers.staging
        staging.begin()
        for admission in step.admissions:
            self._admit(admission, staging)
        for new in step.new_blocks:
            add_blocks(new, rows, staging)

        ends = list(accumulate(step.widths))
        slots = [*range(step.decodes), *step.finishing]
        draw_rows = step.rows[: step.decodes] + [step.rows[slot] for slot in step.finishing]
        sources = [*range(step.decodes), *(ends[slot] - 1 for slot in step.finishing)]
        constraints = self._grammars.constraints(draw_rows)
        masks = [-1] * len(slots) if constraints else []
        for index, draw in enumerate(constraints):
            masks[draw] = index
        staging.write_step(step.rows, step.widths, step.decodes, draw_rows, sources, masks)
        self.model.ops.apply_writes(self.arena.words, staging.finish())

        chunks = self.prompts.advance(step)
        self.prompts.place_embeds(chunks, self.hidden)
        (self.prefilling if ends[-1] > step.decodes else self.decoding).run(ends[-1])
        by_row = self._wanted
        wanted = {draw: by_row[row] for draw, row in enumerate(draw_rows) if row in by_row}
        return Flight(buffers, slots, wanted, constraints, self.prompts.score(chunks, self.hidden))

    def _admit(self, admission: Admission, staging: Staging) -> None:
        admit(admission, self.arena.rows, staging)
        self.prompts.admit(admission)
        self._grammars.admit(admission)
        self._wanted.pop(admission.row, None)
        if admission.sampling.logprobs is not None:
            self._wanted[admission.row] = admission.sampling.logprobs

    def _forward(self, tokens: int, has_prefills: bool) -> None:
        rows = self.arena.rows
        batch = self.model.ops.prepare_inputs(rows, self.arena.order, tokens, has_prefills)
        self.model.forward(batch, rows.block_tables, self.cache, self.hidden[:tokens])
