"""Submits requests to the schedulers, and passes each output to its request's listener.

The rest of the frontend uses the engine only through `EngineClient`, which hides how many replicas
there are and whether a worker or scheduler is being replaced. A listener receives nothing after its
request has finished, failed or been aborted. Every request passes through here, so this is also
where each is timed and counted, exactly once.
"""

import asyncio
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence

import zmq
from msgspec.structs import replace

from headrace.config.flags import flag_name
from headrace.errors import OverloadedError, ServerUnavailableError
from headrace.frontend.engine.adapter_refs import AdapterRefs
from headrace.frontend.engine.control import ControlChannel
from headrace.frontend.engine.pausing import Pausing
from headrace.frontend.engine.recovery import (
    CRASHES_TO_FAIL,
    CRASHES_TO_ISOLATE,
    CrashBlocklist,
    Listener,
    OpenRequest,
    record_crash,
)
from headrace.frontend.engine.replica import Replica
from headrace.frontend.engine.request_stats import Ending, RequestStats, Timeline
from headrace.frontend.engine.routing import Router
from headrace.ipc.control_messages import ConfirmAdapter, ResetCache
from headrace.ipc.payloads import Adapter
from headrace.ipc.scheduler_messages import (
    Abort,
    EngineInfo,
    FromScheduler,
    Interrupted,
    Output,
    Outputs,
    Stats,
    Submit,
    ToScheduler,
)

logger = logging.getLogger(__name__)

# A request that may have crashed its replica waits for that replica, so as not to crash another.
# If the replica stays silent for this long, the request is moved all the same.
_STRANDED_SECONDS = 120


class EngineClient:
    """Tracks the open requests of all replicas. One request here is one choice of an API call."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], addresses: Sequence[str], max_open: int
    ) -> None:
        """Connects to a scheduler at each address. `require_capacity` enforces `max_open`."""
        self.request_stats = RequestStats()
        self.adapters = AdapterRefs(self._broadcast)
        self.replicas = [
            Replica(number, context, address, self._receive)
            for number, address in enumerate(addresses)
        ]
        self.control = ControlChannel(self.replicas, self._restored)
        self.weight_version: str | None = None
        """The version of the weights that write the outputs, if the weights can be updated."""
        self._router = Router(len(addresses))
        self._blocklist = CrashBlocklist()
        self._max_open = max_open
        self._info: EngineInfo | None = None  # None until every replica has come up once.
        self._refusal_reason: str | None = None  # Set once new calls are refused.
        self._failed = False  # Set by `fail_all`. Even an accepted call then cannot submit.
        self._outage: str | None = None  # Set while the server goes on without this model.
        self._ids = itertools.count(1)
        self._open: dict[int, OpenRequest] = {}
        self.unsent: set[Listener] = set()
        """A call keeps itself here while it has requests to submit later. A pause must see it."""
        self.pausing = Pausing(self.control, self._open, self.unsent, self.reset_cache)
        self._last_step_time = time.monotonic()  # When tokens last arrived from any replica.

    @property
    def ready(self) -> bool:
        """Whether start-up has ended, some replica is connected, and new calls are accepted."""
        connected = any(replica.connected for replica in self.replicas)
        return connected and self._info is not None and self._refusal_reason is None

    @property
    def info(self) -> EngineInfo:
        """The combined description of all replicas. It stays available during a restart."""
        if self._info is None or self._failed:
            raise self._unavailable_error()
        return self._info

    def require_ready(self) -> None:
        """Raises `ServerUnavailableError` unless the engine is `ready`."""
        if not self.ready:
            raise self._unavailable_error()

    def require_capacity(self) -> None:
        """Raises if a new call must be refused, because of a shutdown, a pause or a full queue.

        A call that arrives during a restart is accepted, and waits.
        """
        if self._refusal_reason is not None or self._outage:
            raise self._unavailable_error()
        if self.pausing.refuses:
            state = "sleeping" if self.pausing.state == "sleeping" else "paused"  # Or draining.
            raise ServerUnavailableError(f"the server is {state}; try again later")
        if len(self._open) >= self._max_open:
            flag = flag_name("max_queued_requests")
            raise OverloadedError(f"the queue is full: {flag} is {self._max_open}; try again")

    def mint_id(self) -> int:
        """Returns a request id that this frontend has never used."""
        return next(self._ids)

    def submit(self, request: Submit, listener: Listener, adapter: Adapter | None = None) -> None:
        """Opens a request, whose outputs go to `listener`. It holds `adapter` until it ends."""
        if self._failed or self._outage:
            raise self._unavailable_error()
        if adapter is not None:
            self.adapters.hold(adapter)
        entry = OpenRequest(request, listener, Timeline(len(request.prompt), time.monotonic()))
        self._open[request.id] = entry
        if request in self._blocklist:
            # The failure is deferred, as the listener expects no output before `submit` returns.
            asyncio.get_running_loop().call_soon(self._fail_for_crashing, entry)
        else:
            self._route(entry)

    def abort(self, ids: list[int], ending: Ending = "abort") -> None:
        """Stops those of these requests that are still open. The metrics count each as `ending`."""
        by_replica = defaultdict(list)
        for entry in filter(None, map(self._open.get, ids)):
            by_replica[self.replicas[entry.replica]].append(entry)
        for replica, entries in by_replica.items():
            # The abort must precede `_end`, which may drop an adapter. Otherwise the scheduler
            # could admit a request whose adapter is gone.
            replica.send(Abort([entry.request.id for entry in entries]))
            for entry in entries:
                self._end(entry, ending, time.monotonic())
            replica.recover()  # The others may have been waiting for an isolated request.

    async def stats(self) -> list[Stats | None]:
        """Returns each replica's stats, or None where it does not answer. Raises if none does."""
        _ = self.info  # Raises before start-up has ended, and after `fail_all`.
        queries = (replica.stats() for replica in self.replicas)
        answers = await asyncio.gather(*queries, return_exceptions=True)
        errors = [answer for answer in answers if isinstance(answer, BaseException)]
        if len(errors) == len(answers):
            raise self._unavailable_error() if self._outage else errors[0]
        return [answer if isinstance(answer, Stats) else None for answer in answers]

    async def reset_cache(self, recompute: bool = False) -> None:
        """Empties every prefix cache, as `ResetCache` says. Call it inside a control operation."""
        await self.control.run_where_up(ResetCache(recompute))
        self._router.forget_prefixes()

    async def confirm_adapter(self, digest: str) -> None:
        """Waits until every rank has a held adapter. A replica that is down gets it later."""
        while not (connected := [replica for replica in self.replicas if replica.connected]):
            if self._failed or self._outage:
                raise self._unavailable_error()
            await asyncio.sleep(0.05)
        await self.control.run(ConfirmAdapter(digest), connected)

    def stop_admitting(self, reason: str) -> None:
        """Refuses new calls with this reason, and lets the accepted ones finish."""
        self._refusal_reason = reason

    def fail_all(self, reason: str) -> None:
        """Fails every open request with this reason, and refuses new ones."""
        self._refusal_reason = reason
        self._failed = True
        self._fail_open()

    def set_outage(self, reason: str | None) -> None:
        """Fails the open requests and refuses new ones with this reason, until it is None."""
        self._outage = reason and f"the model is down: {reason}"
        self.control.outage = self._outage
        if reason:
            self._fail_open()

    def _fail_open(self) -> None:
        for listener in {entry.listener for entry in self._open.values()}:
            listener.fail(self._unavailable_error())

    def close(self) -> None:
        for replica in self.replicas:
            replica.close()

    def _unavailable_error(self) -> ServerUnavailableError:
        state = "the engine is restarting" if self._info else "the model is still loading"
        return ServerUnavailableError(self._refusal_reason or self._outage or state)

    def _broadcast(self, message: ToScheduler) -> None:
        for replica in self.replicas:
            replica.send(message)

    def _route(self, entry: OpenRequest) -> None:
        """Assigns a request to a replica. If none is available, the request waits on one."""
        number = 0
        if len(self.replicas) > 1:
            usable = [replica for replica in self.replicas if replica.available] or self.replicas
            # A restart may have shrunk a replica's context since the request was accepted. Choose
            # among those that hold the whole request or, if none does, among the largest.
            length = len(entry.request.prompt) + entry.request.sampling.max_tokens
            needed = min(length, max(replica.max_model_len for replica in usable))
            usable = [replica for replica in usable if replica.max_model_len >= needed]
            loads = {replica.number: len(replica.open) for replica in usable}
            number = self._router.choose(entry.request, loads)
        self.replicas[number].add(entry)

    def _receive(self, replica: Replica, message: FromScheduler | None) -> None:
        """Handles a message from a replica's scheduler. None means that the connection is lost."""
        was_available = replica.available
        if isinstance(message, Outputs):
            self._deliver(message.outputs)
        elif isinstance(message, Interrupted):
            replica.connected = False
            self._handle_crash(message.suspects)
        elif isinstance(message, EngineInfo):
            self._router.reset(replica.number, message.kv_cache_tokens + message.host_cache_tokens)
            infos = [each.info for each in self.replicas if each.info]
            if len(infos) == len(self.replicas):
                self._info = _combine_infos(infos)
            # A new scheduler needs the adapters before `recover` sends their requests.
            for adapter in self.adapters.held.values():
                replica.send(adapter)
            self.control.replica_came_up(replica)
        replica.recover()
        if message is None:
            asyncio.get_running_loop().call_later(
                _STRANDED_SECONDS, self._move_stranded, replica, replica.heard
            )
        if not isinstance(message, Outputs) or replica.available != was_available:
            self._move_all_waiting()

    def _restored(self, replica: Replica) -> None:
        """Sends requests to a replica that the control channel has held them back from."""
        replica.recover()
        self._move_all_waiting()

    def _move_all_waiting(self) -> None:
        for replica in self.replicas:
            self._move_waiting(replica, crash_limit=CRASHES_TO_ISOLATE)

    def _move_stranded(self, replica: Replica, heard: int) -> None:
        """Moves all of a lost replica's requests, unless its message count has passed `heard`."""
        if replica.heard == heard:
            self._move_waiting(replica, crash_limit=math.inf)

    def _move_waiting(self, source: Replica, crash_limit: float) -> None:
        """Reroutes the requests that wait on a replica that is down or running isolated requests.

        Requests with `crash_limit` crashes or more stay. Nothing moves unless another replica is
        available.
        """
        if not source.available and any(replica.available for replica in self.replicas):
            for entry in list(source.open.values()):
                waiting = not (source.connected and entry.sent)
                if waiting and entry.crashes < crash_limit:
                    self._route(source.open.pop(entry.request.id))

    def _handle_crash(self, ids: list[int]) -> None:
        """Records that the worker died while running these requests, and fails a proven culprit."""
        suspects = [self._open[id] for id in ids if id in self._open]
        if culprit := record_crash(suspects):
            logger.error("failing a request that the worker has died on %d times", CRASHES_TO_FAIL)
            self._blocklist.add(culprit.request)
            self._fail_for_crashing(culprit)

    def _fail_for_crashing(self, entry: OpenRequest) -> None:
        reason = f"the worker crashed {CRASHES_TO_FAIL} times on this request"
        self._deliver([Output(entry.request.id, len(entry.output), [], "error", error=reason)])

    def _end(self, entry: OpenRequest, ending: Ending, now: float) -> None:
        """Forgets a request, counts its ending, and releases its adapter."""
        del self._open[entry.request.id]
        self.replicas[entry.replica].open.pop(entry.request.id, None)
        self.request_stats.record_end(entry.timeline, ending, now)
        if entry.request.adapter is not None:
            self.adapters.release(entry.request.adapter)

    def _deliver(self, outputs: list[Output]) -> None:
        """Records a step's outputs, and passes each to its listener.

        The loop runs for every generated token. Most requests also had a token in the previous
        step and so share one inter-token latency, which is recorded once, with their number.
        """
        entries = self._open
        request_stats = self.request_stats
        now = time.monotonic()
        previous_step = self._last_step_time
        tokens = 0
        step_gaps = 0
        for output in outputs:
            # An aborted request's last outputs may already be on their way.
            if (entry := entries.get(output.id)) is None:
                continue
            timeline = entry.timeline
            if count := len(output.token_ids):
                if timeline.last_token is previous_step:
                    step_gaps += 1
                elif timeline.last_token is None:
                    request_stats.record_first_token(timeline, now)
                else:
                    request_stats.inter_token_seconds.observe(now - timeline.last_token)
                timeline.last_token = now
                timeline.output_tokens += count
                tokens += count
                entry.output += output.token_ids
            elif output.finish_reason is None and timeline.admitted is None:
                # An empty output announces that the request has entered the batch.
                request_stats.record_admission(timeline, now)
            if output.finish_reason is not None:
                self._end(entry, output.finish_reason, now)
            entry.listener.receive(output)
        if tokens:
            self._last_step_time = now
            request_stats.generated_tokens += tokens
            request_stats.inter_token_seconds.observe(now - previous_step, step_gaps)


def _combine_infos(infos: list[EngineInfo]) -> EngineInfo:
    """Describes all replicas as one engine, whose context is the smallest of theirs."""
    return replace(
        infos[0],
        device=", ".join(dict.fromkeys(info.device for info in infos)),
        max_model_len=min(info.max_model_len for info in infos),
        kv_cache_tokens=sum(info.kv_cache_tokens for info in infos),
        processes=[process for info in infos for process in info.processes],
    )
