"""Connects the launcher to one frontend, whose side is in `frontend/lifecycle.py`.

The frontend's event loop sends heartbeats, and the launcher sends the reason when it gives up.
Neither side ever blocks on the other.
"""

import socket
from contextlib import suppress

from headrace.launcher.stopwatch import Stopwatch

HUNG_SECONDS = 60  # A frontend hangs if it sends no heartbeat for this long.
_MAX_REASON_CHARACTERS = 1000


class FrontendLink:
    """A pair of connected sockets. The frontend inherits `frontend_fd`."""

    def __init__(self) -> None:
        self._own_end, self._frontend_end = socket.socketpair()
        self._own_end.setblocking(False)
        self._frontend_end.setblocking(False)
        self.frontend_fd = self._frontend_end.fileno()
        self._silence: Stopwatch | None = None

    def is_hung(self) -> bool:
        """Whether the heartbeats have stopped. Until the first, the start-up deadline applies."""
        with suppress(BlockingIOError):
            self._own_end.recv(4096)
            self._silence = Stopwatch()
        return self._silence is not None and self._silence.read() > HUNG_SECONDS

    def explain_stop(self, reason: str) -> None:
        """Leaves the reason for the frontend to read when it gets SIGTERM."""
        self._own_end.send(reason[:_MAX_REASON_CHARACTERS].encode(errors="replace"))

    def close(self) -> None:
        self._own_end.close()
        self._frontend_end.close()
