"""Tracks one replica, a scheduler with its workers, and the frontend's requests that it serves.

`EngineClient` owns these objects. A request stays in `Replica.open` while the replica is
down, and is submitted again when a new scheduler answers.
"""

import asyncio
from collections import deque
from collections.abc import Callable

import zmq
from msgspec.structs import replace

from headrace.errors import ServerUnavailableError
from headrace.frontend.engine.recovery import OpenRequest, Recovery
from headrace.frontend.engine.scheduler_link import SchedulerLink
from headrace.ipc.control_messages import Control, ControlDone
from headrace.ipc.pixel_table import PixelTable
from headrace.ipc.scheduler_messages import (
    AskStats,
    EngineInfo,
    FromScheduler,
    Stats,
    Submit,
    ToScheduler,
)

STATS_TIMEOUT_SECONDS = 5


class Replica:
    """Holds the link to one scheduler, the state of that link, and the requests routed to it."""

    def __init__(
        self,
        number: int,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        on_message: Callable[["Replica", FromScheduler | None], None],
    ) -> None:
        """`on_message` gets all but the answers to questions, and None after a disconnect."""
        self.number = number
        self.info: EngineInfo | None = None
        """This comes from the latest scheduler, and is kept while the replica is down."""
        self.connected = False
        """Whether the current scheduler has answered `Hello` and still has its worker."""
        self.restoring = False
        """Whether requests wait for `ControlChannel` to bring a new scheduler up to date."""
        self.came_up = asyncio.Event()
        """This is set each time a scheduler answers. `lifecycle.py` waits for it and clears it."""
        self.heard = 0
        """This counts the messages received, so that others can tell whether any has come."""
        self.open: dict[int, OpenRequest] = {}
        """These are the unfinished requests that are routed to this replica, by id."""
        self._recovery = Recovery(self.open)
        self._pixels = PixelTable()
        self._pending_stats: deque[asyncio.Future[Stats]] = deque()
        self._pending_controls: dict[int, asyncio.Future[ControlDone | None]] = {}
        self._on_message = on_message
        self._link = SchedulerLink(context, address, self._handle_message, self._handle_disconnect)

    @property
    def available(self) -> bool:
        """Whether a new request would be sent at once: the replica is up and not in a recovery."""
        return self.connected and self._recovery.over and not self.restoring

    @property
    def max_model_len(self) -> int:
        """The context length that the replica last reported, or zero before its first report."""
        return self.info.max_model_len if self.info else 0

    def add(self, entry: OpenRequest) -> None:
        """Routes a request here. If the replica is not available, `recover` sends it later."""
        self.open[entry.request.id] = entry
        entry.replica = self.number
        if self.available:
            self.send(entry.submission(self.max_model_len))

    def recover(self) -> None:
        """Submits the requests that a recovery in progress allows by now."""
        if self.connected and not (self._recovery.over or self.restoring):
            for request in self._recovery.due(self.max_model_len):
                self.send(request)

    def send(self, message: ToScheduler) -> None:
        """Sends a message, or drops it if the replica is down.

        Nothing is lost by that, because the next scheduler gets every open request and adapter.
        """
        if self.connected:
            if isinstance(message, Submit) and message.spans:
                message = replace(message, spans=list(map(self._pixels.strip, message.spans)))
            self._link.send(message)

    async def stats(self) -> Stats:
        """Returns the scheduler's stats. Raises ServerUnavailableError if it is down or silent."""
        if not self.connected:
            raise _restarting()
        answer: asyncio.Future[Stats] = asyncio.get_running_loop().create_future()
        self._pending_stats.append(answer)
        self.send(AskStats())
        try:
            return await asyncio.wait_for(answer, STATS_TIMEOUT_SECONDS)
        except TimeoutError:
            raise ServerUnavailableError("the scheduler does not answer") from None

    def control(self, control: Control) -> asyncio.Future[ControlDone | None]:
        """Sends a command. The answer is None if the replica is down, or is lost meanwhile."""
        answer: asyncio.Future[ControlDone | None] = asyncio.get_running_loop().create_future()
        if self.connected:
            self._pending_controls[control.id] = answer
            self.send(control)
        else:
            answer.set_result(None)
        return answer

    def close(self) -> None:
        self.connected = False  # A control operation that is being cancelled may still send.
        self._link.close()

    def _handle_message(self, message: FromScheduler) -> None:
        self.heard += 1
        if isinstance(message, Stats):
            answer = self._pending_stats.popleft()
            if not answer.done():  # Its caller may have timed out or been cancelled.
                answer.set_result(message)
            return
        if isinstance(message, ControlDone):
            self._answer_control(message.id, message)
            return
        if isinstance(message, EngineInfo):
            self.info = message
            self.connected = True
            self._recovery = Recovery(self.open)
            self._pixels = PixelTable()
            self.came_up.set()
        self._on_message(self, message)

    def _handle_disconnect(self) -> None:
        self.connected = False
        while self._pending_stats:
            answer = self._pending_stats.popleft()
            if not answer.done():
                answer.set_exception(_restarting())
        for control_id in list(self._pending_controls):
            self._answer_control(control_id, None)
        self._on_message(self, None)

    def _answer_control(self, control_id: int, done: ControlDone | None) -> None:
        if not (answer := self._pending_controls.pop(control_id)).cancelled():  # As at shutdown.
            answer.set_result(done)


def _restarting() -> ServerUnavailableError:
    return ServerUnavailableError("the engine is restarting")
