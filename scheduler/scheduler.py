"""Takes in requests, and turns the worker's results into their outputs.

`Scheduler` is a state machine without I/O. `server.py` drives it with `add`, `abort`, `plan` and
`commit`. It plans the next step before the last one's result is back, so a request goes through:

    waiting -> prefill -> decode -> draining -> released (or waiting again, if it was preempted)

A waiting request may be parked outside the queue, until its grammar has been compiled, its late
mask is ready, its LoRA adapter fits, the vision tower has loaded, or its prefix has been computed
by another request or loaded from the host.

`planner.py` decides what each step computes. Only `commit` advances a request's tokens and KV
length.
"""

import math
from collections import defaultdict
from typing import Literal

from msgspec.structs import replace

from headrace.config.limits import BLOCK_SIZE
from headrace.ipc.payloads import Pixels
from headrace.ipc.scheduler_messages import Output, Slot, Stats, Submit
from headrace.ipc.worker_messages import (
    Copied,
    DraftResult,
    GrammarCompiled,
    Grown,
    MaskReady,
    SampleFailure,
    Step,
    StepResult,
    TowerLoaded,
    Transfer,
    WorkerReady,
)
from headrace.results import Logprobs
from headrace.scheduler.control import ControlQueue
from headrace.scheduler.grammars import GrammarGate
from headrace.scheduler.pacing import USUAL_DEPTH
from headrace.scheduler.planner import Planner
from headrace.scheduler.request import Request
from headrace.scheduler.stats.totals import Totals


class Scheduler:
    """Continuous batching with chunked prefill, prefix caching and preemption, for one worker."""

    def __init__(
        self,
        worker: WorkerReady,
        max_in_flight: int = USUAL_DEPTH,
        restarts: int = 0,
        prefix_caching: bool = True,
        totals: Totals | None = None,
        first_copy: int = 1,
    ) -> None:
        """`first_copy` must be above the number of any copy or command that the worker has had."""
        self._totals = totals or Totals()
        self.grammars = GrammarGate()
        self.planner = Planner(
            worker, max_in_flight, prefix_caching, self._totals, self.grammars, first_copy
        )
        self.cache, self.in_flight = self.planner.cache, self.planner.in_flight
        self.control = ControlQueue(self.planner, len(worker.pids), first_copy)
        self._worker = worker
        self._restarts = restarts
        self._prefix_caching = prefix_caching
        self._requests: dict[tuple[bytes, int], Request] = {}  # All that are not done.
        self._tower: TowerLoaded | None = None  # A worker loads its tower after it is ready.
        self._awaiting_tower: list[Request] = []
        # What `take_outputs` has yet to hand over.
        self._outputs: defaultdict[bytes, list[Output]] = defaultdict(list)

    # Adding, aborting and reporting

    def add(self, frontend: bytes, submit: Submit) -> None:
        """Queues a request, or ends it at once if it is already complete or cannot be served."""
        if (frontend, submit.id) in self._requests:
            raise ValueError(f"request id {submit.id} is already in use")
        self.planner.arrivals += 1
        if (rules := self._worker.pooling) and rules.trailing_pad is not None:
            submit = replace(submit, prompt=_without_trailing(submit.prompt, rules.trailing_pad))
        request = Request(frontend, submit, self.planner.arrivals)
        pictures = [span for span in submit.spans if isinstance(span.data, Pixels)]
        if pictures and self._worker.tower and self._worker.tower.two_way:
            request.longest_unsplit = max(span.length for span in pictures)
        if not self._prefix_caching:  # After sitting out it may reuse blocks, but only its own.
            request.cache_salt = request.arrival
        self._requests[frontend, submit.id] = request
        context = self._worker.max_model_len
        # A request that is resumed after a restart brings its output so far.
        if submit.output and submit.output[-1] in request.stop_token_ids:
            self._finish(request, "stop")
        elif submit.output and len(request.tokens) >= request.max_length:
            self._finish(request, "length")
        elif not submit.prompt:
            self._finish(request, "error", "the prompt is empty")
        elif submit.pooling and (not rules or submit.sampling.max_tokens):
            self._finish(request, "error", "the model cannot pool this request")
        elif rules and not (submit.pooling or rules.generates):
            self._finish(request, "error", "the model only pools")
        elif request.max_length > context:
            self._finish(request, "error", f"prompt and max_tokens exceed the context of {context}")
        elif not self.cache.can_hold(request.max_length, request.longest_unsplit):
            error = "the KV cache is too small for a whole image; raise --kv-cache-tokens"
            self._finish(request, "error", error)
        elif pictures:
            self._queue_with_pictures(request)
        else:
            self._queue(request)

    def _queue(self, request: Request) -> None:
        self.planner.rank(request)
        if not self.grammars.park(request):
            self.planner.waiting.extend([request])

    def _queue_with_pictures(self, request: Request) -> None:
        if self._tower is None:
            self._awaiting_tower.append(request)
        elif self._tower.error is not None:
            self._finish(request, "error", f"the vision tower did not load: {self._tower.error}")
        else:
            self._queue(request)

    def tower_loaded(self, answer: TowerLoaded) -> None:
        """Queues the requests that waited for the vision tower, or fails them without one."""
        self._tower = answer
        for request in self._awaiting_tower:
            if not request.done:
                self._queue_with_pictures(request)
        self._awaiting_tower.clear()

    def grammar_compiled(self, answer: GrammarCompiled) -> None:
        """Queues the requests that waited for a grammar, or fails them if it did not compile."""
        parked = self.grammars.resolve(answer.grammar, compiled=answer.error is None)
        if answer.error is None:
            self.planner.waiting.extend(parked)
            return
        for request in parked:
            output = self._finish(request, "error", f"the grammar does not compile: {answer.error}")
            output.caused_by_request = True

    def mask_ready(self, answer: MaskReady) -> None:
        """Queues a request that has sat out."""
        self.planner.waiting.extend(self.grammars.resolve_mask(answer.key))

    def transfer_done(self, answer: Copied | Grown) -> None:
        """Takes one rank's answer about its host memory."""
        if isinstance(answer, Copied):
            self.planner.copied(answer)
        else:
            self.cache.host.grown(answer)

    def abort(self, frontend: bytes, ids: list[int]) -> None:
        """Drops requests without any further output. Unknown ids are ignored."""
        for request_id in ids:
            if request := self._requests.get((frontend, request_id)):
                self._mark_done(request)
        self.planner.release_drained()
        if len(self.planner.waiting) > 2 * len(self._requests):  # Most of the queue is aborted.
            self.planner.waiting.drop_done()

    def abort_all(self, frontend: bytes) -> None:
        """Aborts every request of a frontend that has disconnected."""
        self.abort(frontend, [key[1] for key in self._requests if key[0] == frontend])

    def take_outputs(self, *, admissions: bool = False) -> dict[bytes, list[Output]]:
        """Returns all the outputs since the last call, by frontend.

        With `admissions`, it adds an empty output for each request that has been admitted for the
        first time, which tells the frontend that the request has left the queue.
        """
        outputs = self._outputs
        self._outputs = defaultdict(list)
        if admissions:
            for request in self.planner.newly_admitted:
                offset = len(request.tokens) - request.prompt_length
                outputs[request.frontend].append(Output(request.id, offset, []))
        self.planner.newly_admitted.clear()
        return outputs

    def suspects(self) -> dict[bytes, list[int]]:
        """Returns, by frontend, the ids of the requests that the worker is busy with.

        If the worker dies, one of these may be the cause: the worker was computing their tokens or
        their masks, or compiling their grammars.
        """
        busy = set(self.grammars.parked())
        for step, requests in self.in_flight:
            by_slot = zip(requests, step.query_lens, strict=True)
            busy.update(request for request, query_len in by_slot if query_len)
        ids: dict[bytes, list[int]] = {}
        for request in busy:
            if not request.done:
                ids.setdefault(request.frontend, []).append(request.id)
        return ids

    def stats(self) -> Stats:
        running = sum(not request.done for request in self.planner.by_row.values())
        blocks, host = self.cache.tokens // BLOCK_SIZE, self.cache.host
        return Stats(
            running=running,
            waiting=len(self._requests) - running,
            # All pools and all state share the memory, so its use is given as a part of `blocks`.
            kv_blocks_used=math.ceil(round(self.cache.blocks.usage() * blocks, 6)),
            kv_blocks_total=blocks,
            host_bytes_used=host.bytes_of(host.used),
            host_bytes_total=host.bytes_of(host.limit),
            **self._totals.as_dict(),
            worker_restarts=self._worker.restarts,
            scheduler_restarts=self._restarts,
            # `decoding` comes from the request, because the slot table counts a prefill as a
            # decode as soon as its last chunk has been planned.
            slots=[
                Slot(request.row, request.decoding, request.prompt_length, request.kv_length)
                for request in map(self.planner.by_row.__getitem__, self.planner.slots.rows)
            ],
        )

    # Planning and committing

    def plan(self) -> Step | None:
        """Returns the next step, or None if there is none until another message arrives."""
        return None if self.control.halted else self.planner.plan()

    def take_transfers(self) -> list[Transfer]:
        """Returns what `plan` has asked of the worker's memory. It goes before that call's step."""
        transfers = self.cache.transfers[:]
        self.cache.transfers.clear()
        return transfers

    def commit(self, result: StepResult) -> None:
        """Applies the result of the oldest step in flight, but for requests done or sitting out."""
        step, requests = self.planner.pop_step()
        self._totals.steps += 1
        for slot, failure in result.failures.items():
            self._fail(requests[slot], failure)
        for slot in result.late:
            self.planner.sit_out(requests[slot])

        for slot in range(step.decodes):
            request = requests[slot]
            if not (request.done or request.mask_is_late):
                self._commit_decode(request, result.tokens[slot], result.logprobs.get(slot))
        for slot, allowed in enumerate(step.drafts):
            self._commit_drafts(requests[slot], allowed, result.verified.get(slot))
        self.planner.draft_room.note_result(step, result)

        # A chunk does not depend on the mask that follows it, so it counts even if that was late.
        for slot in range(step.decodes, len(requests)):
            if step.query_lens[slot] and not requests[slot].done:
                self._commit_chunk(requests[slot], step.query_lens[slot], result, slot)
        if snapshots := self.cache.snapshots:
            for slot in step.saves:
                snapshots.commit(requests[slot])
        for sample, slot in enumerate(step.finishing, step.decodes):
            if not (requests[slot].done or requests[slot].mask_is_late):
                self._append_token(requests[slot], result.tokens[sample], result.logprobs.get(slot))
        self.planner.release_drained()

    def _commit_decode(self, request: Request, token: int, logprobs: Logprobs | None) -> None:
        request.kv_length += 1
        if not request.kv_length % BLOCK_SIZE:
            self.cache.publish(request, 1)
            self.cache.trim_windows(request)
        self._append_token(request, token, logprobs)

    def _commit_drafts(self, request: Request, allowed: int, verified: DraftResult | None) -> None:
        """Replaces a decode's allowance of drafts by the tokens that the accepted ones gave."""
        request.unverified_drafts -= allowed
        request.planned_length -= allowed
        if verified is not None and not request.mask_is_late:
            request.planned_length += len(verified.tokens)
            self._totals.drafts += 1
            self._totals.draft_tokens += verified.drafted
            self._totals.accepted_tokens += len(verified.tokens)
            for index, token in enumerate(verified.tokens):
                if not request.done:
                    logprobs = verified.logprobs[index] if verified.logprobs else None
                    self._commit_decode(request, token, logprobs)
            if verified.failure is not None:
                self._fail(request, verified.failure)
        # Once `planned_length` is exact again, it may show that the last step is already in flight.
        became_exact = allowed and not request.unverified_drafts
        is_last = became_exact and request.planned_length + 1 == request.max_length
        if is_last and request.row in self.planner.slots:
            self.planner.unschedule(request)

    def _commit_chunk(
        self, request: Request, query_len: int, result: StepResult, slot: int
    ) -> None:
        """Commits a prefill chunk's KV, and wakes the requests that waited for its blocks."""
        request.kv_length += query_len
        self.planner.chunk_committed(request, self.cache.publish(request, query_len))
        self.cache.trim_windows(request)
        if request.prompt_logprobs is not None:
            request.prompt_logprobs += result.prompt_logprobs.get(slot, ())
        if request.kv_length == request.max_length:  # max_tokens is 0, so no token will follow.
            output = self._finish(request, "stop" if request.pooling else "length")
            output.pooled = result.pooled.get(slot)
            self._attach_prompt_results(request, output)

    def _append_token(self, request: Request, token: int, logprobs: Logprobs | None) -> None:
        """Adds a sampled token to the request and to its outputs, and checks for a stop."""
        tokens = request.tokens
        output = Output(request.id, len(tokens) - request.prompt_length, [token])
        self._outputs[request.frontend].append(output)
        self._totals.generated_tokens += 1
        tokens.append(token)
        if logprobs is not None:
            output.logprobs = [logprobs]
        if not output.offset:
            self._attach_prompt_results(request, output)
        if token in request.stop_token_ids:
            output.finish_reason = "stop"
            self._mark_done(request)
        elif len(tokens) == request.max_length:
            output.finish_reason = "length"
            self._mark_done(request)

    def _attach_prompt_results(self, request: Request, first_output: Output) -> None:
        first_output.cached_tokens = request.cached_tokens or 0
        first_output.prompt_logprobs = request.prompt_logprobs
        request.prompt_logprobs = None

    def _fail(self, request: Request, failure: SampleFailure) -> None:
        """Ends a request for which the worker could not sample a token."""
        if request.mask_is_late:
            return  # The sample followed a void token.
        is_nan = failure.kind == "nan"
        if is_nan:
            # NaN shows only in the logits, so it may be in a block that was published long before.
            self.cache.invalidate(request)
        if not request.done:
            if is_nan:
                self._totals.nan_requests += 1
            output = self._finish(request, "error", failure.message)
            output.caused_by_request = not is_nan

    # Finishing

    def _finish(
        self, request: Request, reason: Literal["stop", "length", "error"], error: str | None = None
    ) -> Output:
        """Ends a request with an output that holds no token, and returns that output."""
        offset = len(request.tokens) - request.prompt_length
        output = Output(request.id, offset, [], reason, error=error)
        self._outputs[request.frontend].append(output)
        if reason == "error":
            self._totals.failed_requests += 1
        self._mark_done(request)
        return output

    def _mark_done(self, request: Request) -> None:
        """Ends a request, whether it is waiting, parked, running or draining."""
        request.done = True
        del self._requests[request.frontend, request.id]
        self.planner.drop(request)


def _without_trailing(tokens: list[int], token: int) -> list[int]:
    """Returns `tokens` without any run of `token` at their end. The first always stays."""
    end = len(tokens)
    while end > 1 and tokens[end - 1] == token:
        end -= 1
    return tokens[:end]
