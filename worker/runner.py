"""Runs the scheduler's steps on the device, and returns their results in order.

A step writes its changes to the arena, replays the forward graph, replays the sampling graph, and
starts copying the tokens to the host. The host launches step N + 1 before it waits for step N, so
the device always has work queued. The runner holds at most two steps, each with its own host
buffers. Any third step that the scheduler has sent waits in the socket.

`worker/server.py` calls `run` on rank 0, and `worker/relay.py` calls `follow` on the other ranks.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from headrace.checkpoint.model_config import HeadConfig
from headrace.config.server_config import ServerConfig
from headrace.ipc.rank_messages import Relayed
from headrace.ipc.worker_messages import Admission, Move, Step, StepResult, Transfer
from headrace.worker.drafting.draft_model import ModelDrafter
from headrace.worker.drafting.heads.drafter import HeadDrafter
from headrace.worker.drafting.heads.head import DraftHead
from headrace.worker.drafting.heads.table import HEADS
from headrace.worker.drafting.ngram import NgramDrafter
from headrace.worker.drafting.recurrent_model import RecurrentDrafter
from headrace.worker.drafting.speculation import Speculation
from headrace.worker.grammar.compiler import GrammarCompiler
from headrace.worker.grammar.matchers import Grammars
from headrace.worker.models.model import Model
from headrace.worker.pooling.pooler import Pooler
from headrace.worker.sleep.sleeper import Sleeper
from headrace.worker.state.admission import admit
from headrace.worker.state.arena import Arena
from headrace.worker.state.cache_memory import CacheMemory
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.host_cache import Answer, HostCache
from headrace.worker.state.layout import lay_out
from headrace.worker.state.staging import Staging
from headrace.worker.step.adapters import AdapterStore
from headrace.worker.step.forward import ForwardPass
from headrace.worker.step.graphs import BucketedGraphs, bucket_sizes, prefill_sizes
from headrace.worker.step.pending import HostBuffers, PendingStep
from headrace.worker.step.prompts import PromptTracker
from headrace.worker.step.sampler import Sampler
from headrace.worker.step.spans import SpanWriter
from headrace.worker.updating.live_weights import LiveWeights
from headrace.worker.vision.tower import Tower


class Runner:
    """One rank's model runner. `startup.build.start_runner` creates it and warms it up."""

    memory: CacheMemory
    host: HostCache | None
    """Start-up adds these two, once it knows how much memory is left."""
    weights: LiveWeights
    """Replaces the weights in place. Start-up sets it."""
    sleeper: Sleeper | None
    """Frees the weights and the KV cache. Start-up sets it, to None if the server cannot sleep."""

    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        compiler: GrammarCompiler | None,
        config: ServerConfig,
        draft_model: Model | DraftHead | None = None,
        head: HeadConfig | None = None,
        tower: Tower | None = None,
        pooler: Pooler | None = None,
    ) -> None:
        """Only rank 0 has a `compiler` or a `draft_model`: it alone makes masks and drafts.

        The exception is a sharded draft head, of which each rank runs its part. Every rank has the
        settings of any draft `head`, so that their forward passes stay alike. Only a model that
        `also_pools` has a `pooler`.
        """
        self.model, self.tower, self.pooler = model, tower, pooler
        self.relay: Callable[[Relayed | Transfer], None] | None = None
        """Sends each step on to the other ranks. Rank 0's server sets it, if there are any."""
        num_groups = len(model.config.groups)
        draft_groups = len(draft_model.config.groups) if draft_model else 0
        self.arena = arena = Arena(
            capacity, model.config.vocab_size, num_groups, model.device, draft_groups
        )
        self.adapters = None
        if config.max_loras and config.max_lora_rank:
            max_ranks = config.max_lora_rank, config.max_expert_lora_rank or 0
            self.adapters = AdapterStore(model, config.max_loras, *max_ranks)
        ngram_drafts = config.speculative == "ngram" and compiler is not None
        self.sampler = Sampler(model, arena, arena.rows, config.logprobs_mode, ngram_drafts)
        self.prompts = PromptTracker(model, arena.rows)
        self.grammars = Grammars(compiler) if compiler else None
        self._num_logprobs: dict[int, int] = {}  # By row, for the requests that want logprobs.

        decode_sizes = bucket_sizes(1, capacity.batch_slots, step=8)
        sizes = decode_sizes, prefill_sizes(capacity.largest_step)
        lora = self.adapters.on_device if self.adapters else None
        self.forward = ForwardPass(
            model, config, arena.rows, arena.order, *sizes, lora, head,
            draft_slots=capacity.drafting_tokens, pictures=arena.pictures,
        )  # fmt: skip
        self._spans = SpanWriter(self.forward, arena, tower)
        sample = partial(self.sampler.sample, self.forward.hidden, states=self.forward.states)
        self.sampling = BucketedGraphs(sample, decode_sizes)
        self.graphs = [*self.forward.graphs.values(), self.sampling]
        """Everything that start-up has to compile and capture."""

        self.drafter: ModelDrafter | HeadDrafter | None = None
        self._head: HeadDrafter | None = None
        self.speculation = Speculation(NgramDrafter(), capacity) if ngram_drafts else None
        if isinstance(draft_model, DraftHead):
            _, drafter = HEADS[draft_model.settings.kind]
            self.drafter = self._head = drafter(draft_model, config, self.forward, arena, capacity)
        elif draft_model:
            model_drafter = RecurrentDrafter if draft_model.config.delta else ModelDrafter
            self.drafter = model_drafter(draft_model, config, self.forward, arena, capacity)
        if self.drafter:
            self.speculation = Speculation(self.drafter, capacity) if compiler else None
            self.graphs += self.drafter.graphs

        self.buffers = deque(HostBuffers(arena, self.sampler) for _ in range(2))
        """The newest step's host buffers, and then those of the step before it."""
        self._pending: PendingStep | None = None

    def run(self, step: Step) -> Iterator[StepResult]:
        """Launches a step, and yields the previous step's result once the device has new work.

        On a GPU, this step's own result comes from the next `run` or `flush`.
        """
        if step.pictures:  # The host waits for the device inside a tower, which would delay this.
            yield from self.flush()
        pending = self._launch_forward(step)
        if self.grammars and pending.constraints:
            # The masks depend on the previous step's tokens. The host waits for those and fills
            # the masks while the device runs this step's forward pass.
            yield from self.flush()
            pending.upload_masks(self.grammars, self.sampler)
        if pending.num_samples:
            self.sampling.run(pending.num_samples)
        pending.copy_to_host(self.sampler)
        if self._head:
            self._head.extending.run(sum(step.query_lens) + pending.num_drafts)
        yield from self.flush()
        self._pending = pending
        if not self.arena.words.is_cuda:  # A CPU has already finished the step.
            yield from self.flush()

    def follow(self, step: Step, drafts: dict[int, int]) -> None:
        """Runs a step that rank 0 has relayed, with rank 0's draft counts. It has no result."""
        pending = self._launch_forward(step, drafts)
        if pending.num_samples:
            self.sampling.run(pending.num_samples)
        pending.buffers.record_event()
        if self._head:
            self._head.extending.run(sum(step.query_lens) + pending.num_drafts)
        self.buffers[1].wait()  # The next step will overwrite the previous step's buffers.

    def transfer(self, transfer: Transfer, answer: Answer) -> None:
        """Starts work on the cache's memory, on every rank. Another thread may call `answer`."""
        if self.relay:
            self.relay(transfer)
        if not isinstance(transfer, Move):
            assert self.host is not None
            self.host.start(transfer, answer)
            return
        if self.host and transfer.after_copies:
            self.host.wait()
        self.memory.move(transfer)

    def flush(self) -> Iterator[StepResult]:
        """Waits for the pending step, if there is one, and yields its result."""
        if pending := self._pending:
            self._pending = None
            result = pending.collect()
            yield result
            if self.speculation:
                self.speculation.observe(pending, result)

    def reset(self) -> None:
        """Discards the pending step and all that was kept for a scheduler that is now gone."""
        for _ in self.flush():
            pass
        if self.host:  # A load that is under way would overwrite the new scheduler's blocks.
            self.host.wait()
        if self.grammars:
            self.grammars.slow.clear()
        if self.adapters:
            self.adapters.drop_all()
        if self.tower:
            self.tower.outputs.clear()

    def _launch_forward(self, step: Step, drafts: dict[int, int] | None = None) -> PendingStep:
        """Launches all of a step that comes before sampling. `drafts` has draft counts by slot."""
        self.buffers.rotate()
        buffers, hidden = self.buffers[0], self.forward.hidden

        # Stage the changes to the rows.
        staging = buffers.staging
        staging.begin()
        for admission in step.admissions:
            self._admit(admission, staging)
        for new in step.new_blocks:
            self.memory.add_blocks(new, staging)

        # Settle the drafts, on which the step's shape depends on every rank.
        drafts = self.speculation.draft(step, staging) if self.speculation else drafts or {}
        if self.relay:
            self.relay(Relayed(step, drafts))
        if self._head and drafts:
            self._head.draft(step, drafts, staging)

        # Lay out the slots and the samples, and send all the writes to the device.
        layout, first_samples = lay_out(step, drafts)
        pending = PendingStep(buffers, step, layout.sample_rows, first_samples, drafts)
        by_row = self._num_logprobs
        pending.num_logprobs = {
            index: by_row[row] for index, row in enumerate(pending.rows) if row in by_row
        }
        if self.grammars:
            layout.masks = pending.assign_masks(self.grammars.constraints(pending.rows))
        chunks = self.prompts.advance(step, layout.decodes)
        self._spans.stage(layout, chunks, staging)
        staging.write_step(layout)
        self.model.ops.apply_writes(self.arena.words, staging.finish())
        if drafts and (self.model.ranks or pending.constraints):
            self._share_draft_tokens(pending)

        # Run the model, between the parts of a step that stay outside its graph.
        if self.tower:
            self.tower.encode(step)
        self._spans.before_forward(chunks)
        tokens = sum(layout.query_lens)
        lora = self.adapters is not None and self.adapters.used_by(step.rows)
        pooler = self.pooler if self.pooler and self.pooler.has_texts(step) else None
        whole = any(chunk.prompt.admission.score_prompt for chunk in chunks)
        whole = whole or (pooler is not None and pooler.all_tokens)
        if self._head:
            self._head.before_forward()
        self.forward.run(tokens, prefills=tokens > layout.decodes, lora=lora, all_tokens=whole)
        self._spans.after_forward()
        for slot, snapshot in step.saves.items():
            self.forward.states.save(step.rows[slot], snapshot)
        pending.prompt_logprobs = self.prompts.score(chunks, hidden)
        if pooler:
            pending.vectors = pooler.launch(step, hidden[layout.decodes :])
        return pending

    def _share_draft_tokens(self, pending: PendingStep) -> None:
        """Copies the drafts from rank 0's device to the other ranks, and to the host's grammars."""
        all_tokens, indices = self.arena.rows.tokens, self.arena.decode_token_indices()
        decode_tokens = all_tokens[indices]
        if self.model.ranks:
            self.model.ranks.broadcast(decode_tokens)
            all_tokens[indices] = decode_tokens
        if pending.constraints:
            pending.buffers.copy_decode_tokens(decode_tokens)

    def _admit(self, admission: Admission, staging: Staging) -> None:
        """Gives a row to a new request, replacing all that any feature has kept for that row."""
        admit(admission, self.arena.rows, staging)
        if admission.snapshot:
            self.forward.states.restore(admission.row, admission.snapshot)
        features = self.prompts, self._spans, self.grammars, self.adapters, self.speculation
        for feature in (*features, self.pooler):
            if feature:
                feature.admit(admission)
        self._num_logprobs.pop(admission.row, None)
        if admission.sampling.logprobs is not None:
            self._num_logprobs[admission.row] = admission.sampling.logprobs
