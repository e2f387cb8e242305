"""Requests that wait for the worker to compile their grammar, so that no step has to."""

from collections import OrderedDict

from headrace.scheduler.request import Request

# Fewer than the worker keeps. If it has dropped one all the same, it compiles it again.
REMEMBERED = 64


class GrammarGate:
    def __init__(self) -> None:
        self._compiled: OrderedDict[str, None] = OrderedDict()
        self._parked: dict[str, list[Request]] = {}
        self._unasked: list[str] = []

    def park(self, request: Request) -> bool:
        """Hold the request back if its grammar is not known to be compiled."""
        grammar = request.sampling.grammar
        if grammar is None:
            return False
        if grammar in self._compiled:
            self._compiled.move_to_end(grammar)
            return False
        if grammar not in self._parked:
            self._unasked.append(grammar)
        self._parked.setdefault(grammar, []).append(request)
        return True

    def parked(self) -> list[Request]:
        return [request for requests in self._parked.values() for request in requests]

    def take_unasked(self) -> list[str]:
        """The grammars to send to the worker. Each is asked for once until it is answered."""
        unasked, self._unasked = self._unasked, []
        return unasked

    def answer(self, grammar: str, *, compiled: bool) -> list[Request]:
        """Record the worker's answer, and return the live requests that waited for it."""
        if compiled:
            self._compiled[grammar] = None
            if len(self._compiled) > REMEMBERED:
                self._compiled.popitem(last=False)
        return [request for request in self._parked.pop(grammar, ()) if not request.done]
