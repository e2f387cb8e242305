"""Holds requests back while the worker does slow work for their grammars on other threads.

Compiling a grammar can take far longer than a step, and so can a mask. A request joins the waiting
queue only when the worker has finished, so that no step waits for it. If the request ends first,
the worker is told to stop.
"""

from collections import OrderedDict

from headrace.ipc.worker_messages import Abandon, AwaitMask, CompileGrammar, GrammarWork
from headrace.scheduler.request import Request

# This many grammars are assumed to be compiled still. Only their hashes are kept. A wrong guess
# does no harm, since the worker compiles a grammar that it lacks as part of the first mask.
MAX_REMEMBERED = 64


class GrammarGate:
    """Tracks which grammars the worker has compiled, and which requests wait for the worker."""

    def __init__(self) -> None:
        self._compiled: OrderedDict[int, None] = OrderedDict()  # The least recently used first.
        self._parked: dict[str, dict[Request, None]] = {}  # By grammar, in order of arrival.
        self.sitting_out: dict[int, Request] = {}
        """The requests whose mask was late, by `Request.arrival`, until they are admitted again."""
        self._messages: list[GrammarWork] = []

    def park(self, request: Request) -> bool:
        """Holds the request back if its grammar is not known to be compiled, and says if it did."""
        grammar = request.sampling.grammar
        if grammar is None:
            return False
        if hash(grammar) in self._compiled:
            self._compiled.move_to_end(hash(grammar))
            return False
        if grammar not in self._parked:
            self._messages.append(CompileGrammar(grammar))
        self._parked.setdefault(grammar, {})[request] = None
        return True

    def resolve(self, grammar: str, *, compiled: bool) -> list[Request]:
        """Records the worker's answer, and returns the requests that waited for the grammar."""
        if compiled:
            self._compiled[hash(grammar)] = None
            if len(self._compiled) > MAX_REMEMBERED:
                self._compiled.popitem(last=False)
        return list(self._parked.pop(grammar, ()))

    def sit_out(self, request: Request) -> None:
        """Notes that a request's mask was late. If it is done already, the mask is abandoned."""
        request.mask_is_late = True
        self.sitting_out[request.arrival] = request
        if request.done:
            self.drop(request)

    def await_mask(self, request: Request) -> None:
        """Holds a request whose mask was late, once it has given up its row."""
        request.awaits_mask = True
        self._messages.append(AwaitMask(request.arrival))

    def resolve_mask(self, key: int) -> list[Request]:
        """Returns the request whose mask is ready, unless it has ended meanwhile."""
        request = self.sitting_out.get(key)
        if request is None or not request.awaits_mask:
            return []
        request.awaits_mask = False
        return [request]

    def admit(self, request: Request) -> None:
        """Ends any sitting out, as a request is admitted."""
        request.mask_is_late = False
        self.sitting_out.pop(request.arrival, None)

    def drop(self, request: Request) -> None:
        """Forgets a request that is done, and stops the work that only it was waiting for."""
        if self.sitting_out.pop(request.arrival, None):
            self._messages.append(Abandon(request.arrival))
        grammar = request.sampling.grammar
        if grammar is not None and request in (parked := self._parked.get(grammar, {})):
            del parked[request]
            if not parked:
                del self._parked[grammar]
                self._messages.append(Abandon(grammar))

    def parked(self) -> list[Request]:
        compiling = (request for requests in self._parked.values() for request in requests)
        return [*compiling, *(each for each in self.sitting_out.values() if each.awaits_mask)]

    def take_messages(self) -> list[GrammarWork]:
        """Returns what to send to the worker, in order."""
        messages, self._messages = self._messages, []
        return messages
