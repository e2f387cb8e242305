"""Decides what each step computes: who is admitted, who gets tokens, and who is preempted.

`Scheduler` owns a `Planner`, queues requests in it, and tells it what each step's result changed.
Finishing, aborting, preempting and sitting out all go through `unschedule`, and release a row and
its blocks only once no step in flight names the row.
"""

from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from headrace.config.limits import BLOCK_SIZE
from headrace.ipc.payloads import Pixels
from headrace.ipc.worker_messages import Admission, Copied, Step, WorkerReady
from headrace.scheduler.cache.kv_cache import KvCacheManager
from headrace.scheduler.cache.prefix import PendingPrefixes, reusable_hashes
from headrace.scheduler.grammars import GrammarGate
from headrace.scheduler.lora_pool import LoraPool
from headrace.scheduler.pacing import DraftRoom, token_budget
from headrace.scheduler.pictures import PicturePlanner
from headrace.scheduler.request import Request
from headrace.scheduler.slots import SlotTable
from headrace.scheduler.stats.totals import Totals
from headrace.scheduler.waiting import WaitingQueue

_priority_key = attrgetter("priority_key")
# A request whose prefix is at hand passes those that arrived up to this many places before it.
MAX_PASSED = 64


@dataclass(slots=True)
class _Plan:
    """A step while it is being put together."""

    budget: int
    """The tokens that are still free for prefills. A large picture can make this negative."""
    chunks: dict[int, int] = field(default_factory=dict)
    """The query length of each prefill that gets tokens, by row."""
    saving: list[Request] = field(default_factory=list)
    """The prefills whose recurrent state goes into a snapshot after the step."""
    admissions: list[Admission] = field(default_factory=list)


class Planner:
    """Holds the queue, the batch and the KV cache, and plans steps ahead of their results."""

    def __init__(
        self,
        worker: WorkerReady,
        max_in_flight: int,
        prefix_caching: bool,
        totals: Totals,
        grammars: GrammarGate,
        first_copy: int,
    ) -> None:
        self.slots = SlotTable()
        self.cache = KvCacheManager(worker, first_copy)
        self.waiting = WaitingQueue()
        self.in_flight: deque[tuple[Step, list[Request]]] = deque()
        """The steps that are planned but not committed, oldest first, with each slot's request."""
        self.by_row: dict[int, Request] = {}
        """The requests in the slot table, and those that drain."""
        self.newly_admitted: list[Request] = []
        """The requests admitted for the first time, until `Scheduler.take_outputs` clears this."""
        self.arrivals = 0
        """The `Request.arrival` of the newest request."""
        self.draft_room = DraftRoom(worker.drafting_tokens, worker.max_num_batched_tokens)
        self._worker = worker
        self._max_in_flight = max_in_flight
        self._prefix_caching = prefix_caching
        self._totals = totals
        self._grammars = grammars

        self._pending_prefixes = PendingPrefixes()
        self._lora_pool = LoraPool(worker.max_loras)
        self._pictures = PicturePlanner(worker.tower) if worker.tower else None
        # The head of the queue, if it did not fit in the KV cache and nothing has made room since.
        self._blocked_head: Request | None = None
        # A request that loads its prefix a second time, as those that passed it have evicted that.
        self._reloading: Request | None = None

        self._free_rows = list(range(worker.rows, 0, -1))
        # Requests that have left the slot table, each with the value of `_steps` that frees it.
        self._draining: deque[tuple[int, Request]] = deque()
        self._steps = 0  # The steps that this worker has run and that are committed.

    def rank(self, request: Request) -> None:
        """Moves a new request ahead if its prefix is at hand, to use that before it is lost."""
        if self._uses_prefix_cache(request) and self.cache.is_at_hand(request):
            request.priority_key = (request.priority, request.arrival - MAX_PASSED, request.arrival)

    def plan(self) -> Step | None:
        """Returns the next step, or None if there is none until another message arrives."""
        if len(self.in_flight) == self._max_in_flight:
            return None
        while (step := self._try_plan()) is None:
            # When blocks run out, the steps and copies in flight end before anyone is preempted.
            # That may free some blocks, and a victim's blocks could not be reused any sooner.
            if self.in_flight or self.cache.host.is_busy or not self.slots:
                break
            self._preempt(max(self.by_row.values(), key=_priority_key))
        self.cache.host.store_ahead()
        return step

    def _try_plan(self) -> Step | None:
        """Plans a step from the blocks that are available. If it returns None, it has used none."""
        by_row, num_decodes = self.by_row, self.slots.decodes
        requests = [by_row[row] for row in self.slots.rows]
        decodes, prefills = requests[:num_decodes], requests[num_decodes:]

        # Every decode gets its token, or there is no step. Prefills share the rest of the budget.
        need_block = [each for each in decodes if each.planned_length == each.allocated_length]
        if need_block and not self.cache.has_room(len(need_block)):
            return None
        limit = self._worker.max_num_batched_tokens
        taken = num_decodes + self.draft_room.reserved(num_decodes)
        plan = _Plan(token_budget(limit, taken, self._backlog(prefills)) - taken)
        for request in need_block:
            self.cache.allocate(request, 1)
        self.cache.host.decodes = num_decodes
        self._plan_prefills(plan, prefills)
        if not decodes and not plan.chunks:
            return None
        requests += [by_row[admission.row] for admission in plan.admissions]

        # Find the prefills that sample their first token, and the requests that reach max_tokens.
        query_lens = [1] * num_decodes
        finishing, in_last_step = [], []
        for request in decodes:
            request.planned_length += 1
            if request.planned_length + 1 == request.max_length and not request.unverified_drafts:
                in_last_step.append(request)
        for slot, request in enumerate(requests[num_decodes:], num_decodes):
            query_lens.append(plan.chunks.get(request.row, 0))
            if request.planned_length == len(request.tokens):
                if request.planned_length < request.max_length:  # Not so if max_tokens is 0.
                    finishing.append(slot)
                if request.planned_length + 1 >= request.max_length:
                    in_last_step.append(request)

        draft_budget = self.draft_room.budget(num_decodes, sum(query_lens))
        drafts = self._plan_drafts(decodes, draft_budget)
        rows = self.slots.rows[:]
        # Any allocation may move blocks, so only now are their places final.
        new_blocks = self.cache.take_new_blocks(requests)
        saves = {rows.index(request.row): request.saving[-1].place for request in plan.saving}
        if snapshots := self.cache.snapshots:
            for admission in plan.admissions:
                admission.snapshot = snapshots.restore(by_row[admission.row])
        evicted, pictures = self._pictures.finish_step() if self._pictures else ([], [])
        step = Step(
            rows,
            query_lens,
            num_decodes,
            finishing,
            plan.admissions,
            new_blocks,
            drafts,
            saves,
            evicted_pictures=evicted,
            pictures=pictures,
            draft_budget=draft_budget,
        )
        self.in_flight.append((step, requests))

        # Update the slot table now, so that the next step need not wait for this one's result.
        for slot in finishing:
            self.slots.promote(rows[slot])
        for request in in_last_step:
            self.unschedule(request)
        return step

    def _plan_drafts(self, decodes: list[Request], spare_tokens: int) -> list[int]:
        """Returns how many drafts each decode may have, and allocates blocks for them.

        Drafts are allowed only while blocks are plentiful, two for each running request, so that
        they take none that a request is about to need. The worker decides how many it uses.
        """
        if spare_tokens <= 0 or not self.cache.has_room(2 * len(self.slots)):
            return []
        drafts = []
        for request in decodes:
            # Even if every draft is accepted, each step that is planned before that is known must
            # still have a token to sample within max_tokens.
            tokens_left = request.max_length - request.planned_length - self._max_in_flight
            count = max(min(self._worker.max_drafts, spare_tokens, tokens_left), 0)
            drafts.append(count)
            self.cache.allocate(request, count)
            request.planned_length += count
            request.unverified_drafts += count
        return drafts

    def _backlog(self, prefills: list[Request]) -> int:
        """Estimates the prompt tokens that could be computed now, if the budget had no limit.

        Each waiting request that has a free slot is taken to be as long as the head of the queue.
        """
        backlog = sum(len(request.tokens) - request.planned_length for request in prefills)
        head = self.waiting.peek()
        if head is not None and head is not self._blocked_head:
            free_slots = self._worker.max_num_seqs - len(self.slots)
            backlog += len(head.tokens) * min(len(self.waiting), free_slots)
        return backlog

    def _plan_prefills(self, plan: _Plan, prefills: list[Request]) -> None:
        """Spends the budget on running prefills and waiting requests alike, by priority."""
        prefills.sort(key=_priority_key, reverse=True)  # The next to be served comes last.
        admitting = True
        while plan.budget > 0:
            head = self.waiting.peek() if admitting else None
            if head is not None and (not prefills or head.priority_key < prefills[-1].priority_key):
                admitting = self._try_admit(plan, head)
            elif prefills:
                # Admission stops at a prefill that is left unfinished, since a newcomer could take
                # the blocks that the rest of its prompt needs.
                admitting &= self._plan_chunk(plan, prefills.pop())
            else:
                return

    def _try_admit(self, plan: _Plan, request: Request) -> bool:
        """Admits or parks the head of the queue if it can. Returns whether the next may follow."""
        slots = self._worker.max_num_seqs
        if not request.mask_is_late:
            # Unless slots are kept for those that sit out, they could return only as others end.
            slots -= min(len(self._grammars.sitting_out), slots // 4)
        if len(self.slots) >= slots or not self._free_rows or request is self._blocked_head:
            return False
        if self._reloading and self._reloading.priority_key < request.priority_key:
            return False
        if self._lora_pool.park(request):
            self.waiting.pop()
            return True
        hashes = reusable_hashes(request) if self._uses_prefix_cache(request) else []
        hit_blocks = self.cache.longest_hit(hashes)
        if self._pending_prefixes.park(request, hashes[hit_blocks:]):
            self.waiting.pop()
            return True
        start = hit_blocks * BLOCK_SIZE
        if not (chunk := self._fit_chunk(plan, request, start, len(request.tokens) - start)):
            return False  # It is, or starts with, a piece that this step has no room for.
        # Without a spare block for each running request, the newcomer would soon be preempted.
        outcome = self.cache.admit(request, hit_blocks, chunk, spare_blocks=len(self.slots))
        if outcome == "blocked":
            self._blocked_head = request
            return False
        self.waiting.pop()
        if outcome == "loading":
            request.loads += 1
            if request.loads > 1:
                self._reloading = request
            return True
        plan.admissions.append(self._assign_row(request))
        return self._plan_chunk(plan, request, just_admitted=True)

    def _uses_prefix_cache(self, request: Request) -> bool:
        """A request that has sat out always does, or each of its tokens could cost a prefill."""
        if request.pooling and self._worker.pooling and not self._worker.pooling.reuses_prefixes:
            return False
        return self._prefix_caching or request.mask_is_late

    def _assign_row(self, request: Request) -> Admission:
        """Starts a request that the cache has admitted, and returns the worker's message for it."""
        self._pending_prefixes.register(request)
        request.row = self.cache.blocks.claim_row(self._free_rows)
        self.by_row[request.row] = request
        self.slots.add(request.row)
        if request.cached_tokens is None:  # A preempted request is not counted a second time.
            request.cached_tokens = min(request.kv_length, request.prompt_length)
            self._totals.cached_tokens += request.cached_tokens
            self._totals.host_cached_tokens += min(request.loaded_tokens, request.cached_tokens)
            self._totals.prompt_tokens += request.prompt_length
            self.newly_admitted.append(request)
        if (snapshots := self.cache.snapshots) and self._uses_prefix_cache(request):
            snapshots.admit(request)
        self._grammars.admit(request)
        request.loads = 0
        return Admission(
            row=request.row,
            tokens=request.tokens[:],
            prompt_length=request.prompt_length,
            kv_length=request.kv_length,
            sampling=request.sampling,
            score_prompt=request.score_prompt,
            spans=[
                replace(span, data=None) if isinstance(span.data, Pixels) else span
                for span in request.spans
            ],
            adapter=request.adapter,
            lora_index=self._lora_pool.acquire(request, self.arrivals),
            key=request.arrival,
            pooling=request.pooling,
        )

    def _plan_chunk(self, plan: _Plan, request: Request, *, just_admitted: bool = False) -> bool:
        """Gives a prefill as many tokens as fit. Returns whether it has blocks for all the rest."""
        start = request.planned_length
        remaining = len(request.tokens) - start
        if fitting := self._fit_chunk(plan, request, start, self.cache.max_query_len(request)):
            if not just_admitted and not self.cache.make_room(request, fitting):
                return False
            self.cache.allocate(request, fitting)
            query_len = fitting
            if snapshots := self.cache.snapshots:
                if self.slots.decodes:  # One more step with a prefill would slow them all.
                    snapshots.move_to_chunk_end(request, fitting)
                query_len, saves = snapshots.plan_chunk(request, fitting, self.slots.decodes)
                if saves:
                    plan.saving.append(request)
            plan.chunks[request.row] = query_len
            plan.budget -= query_len
            if self._pictures and request.spans:
                plan.budget -= self._pictures.take(request, start, query_len)
            request.planned_length += query_len
        return fitting == remaining

    def _fit_chunk(self, plan: _Plan, request: Request, start: int, wanted: int) -> int:
        """Returns how many of a prefill's `wanted` tokens from `start` on the step can take."""
        if self._pictures and request.spans:
            return self._pictures.fit(request, start, wanted, plan.budget, first=not plan.chunks)
        if not self.cache.groups:  # An encoder's prompt cannot be split.
            return wanted if wanted <= plan.budget or not plan.chunks else 0
        return min(wanted, plan.budget)

    # Following the steps' results

    def pop_step(self) -> tuple[Step, list[Request]]:
        """Returns the oldest step in flight, whose result is being committed."""
        self._steps += 1
        return self.in_flight.popleft()

    def chunk_committed(self, request: Request, published: list[bytes]) -> None:
        """Wakes the requests that waited for the blocks that a prefill has just published."""
        self.waiting.extend(self._pending_prefixes.resolve(request, published))
        self._blocked_head = None

    def copied(self, answer: Copied) -> None:
        """Wakes the requests that waited for a load, or for the room that a store has made."""
        self.waiting.extend(woken := self.cache.host.copied(answer))
        if self._reloading in woken:
            self._reloading = None
        self._blocked_head = None

    def drop(self, request: Request) -> None:
        """Stops planning for a request that is done."""
        self._grammars.drop(request)
        self.waiting.extend(self._lora_pool.cancel_claim(request))
        if request.row in self.slots:
            self.unschedule(request)

    def sit_out(self, request: Request) -> None:
        """Takes a request whose mask was late out of the batch, as a preemption would."""
        self._grammars.sit_out(request)
        if request.done:
            return
        self._totals.preemptions += 1
        if request.row in self.slots:  # It has left already if its last step was planned.
            self.unschedule(request)

    def reset_cache(self, recompute: bool) -> None:
        """Empties the prefix cache, while no step or copy is in flight.

        A running request is preempted if it is to `recompute`. Otherwise it gets a salt of its own,
        because the blocks that it fills from now on depend on those from before.
        """
        for request in list(self.by_row.values()):
            if recompute:
                self._preempt(request)
            else:
                self.waiting.extend(self._pending_prefixes.resolve(request, request.hashes))
                request.cache_salt, request.hashes = request.arrival, []
        self.cache.clear()
        if self._pictures:
            self._pictures.clear()
        self._blocked_head = None

    def keep_only_kv(self) -> None:
        """Has pictures encoded again, and unfinished prompts scored again, by new weights."""
        for request in list(self.by_row.values()):
            if request.prompt_logprobs:
                self._preempt(request)
        if self._pictures:
            self._pictures.clear()

    def _preempt(self, request: Request) -> None:
        """Frees a request's blocks and queues it again. It keeps its tokens and its priority."""
        self._totals.preemptions += 1
        self.unschedule(request)
        self.release_drained()

    def unschedule(self, request: Request) -> None:
        """Frees a request's slot. Its row then drains, as every step in flight may name it."""
        self.slots.remove(request.row)
        self._draining.append((self._steps + len(self.in_flight), request))
        self._blocked_head = None

    def release_drained(self) -> None:
        """Frees the row, blocks and adapter of each request that no step in flight names."""
        while self._draining and self._draining[0][0] <= self._steps:
            _, request = self._draining.popleft()
            unpublished = request.hashes[request.kv_length // BLOCK_SIZE :]
            self.waiting.extend(self._pending_prefixes.resolve(request, unpublished))
            self.waiting.extend(self._lora_pool.release(request))
            self.cache.release(request)
            del self.by_row[request.row]
            self._free_rows.append(request.row)
            request.row = 0
            self._blocked_head = None
            if request.done:
                continue
            if request.prompt_logprobs:  # Scoring starts over, as the weights may change meanwhile.
                request.prompt_logprobs = []
            if request.mask_is_late:
                self._grammars.await_mask(request)
            else:  # It was preempted.
                self.waiting.extend([request])
