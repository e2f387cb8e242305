"""Does the control channel's commands on one rank, and answers each exactly once.

Both rank 0's loop and the followers' call `Commands.run`, on the thread that runs the steps. A
command that raises is answered with its error, and the worker goes on.
"""

import logging
from collections.abc import Callable
from functools import partial

from headrace.errors import InvalidRequestError
from headrace.ipc.control_messages import ConfirmAdapter, Failure, RankControl, RankDone, Residency
from headrace.worker.runner import Runner
from headrace.worker.updating.receiver import Receiver

logger = logging.getLogger(__name__)


class Commands:
    """Holds what a rank keeps from one command to the next. It outlives any scheduler."""

    def __init__(self, runner: Runner, rank: int) -> None:
        self._runner, self._rank = runner, rank
        self._receiver = Receiver(runner.weights, runner.model.device, rank)

    def run(self, control: RankControl, answer: Callable[[RankDone], None]) -> None:
        """Does a command. Another thread may call `answer`."""

        def attempt(action: Callable[[], object]) -> None:
            answer(RankDone(control.number, self._rank, failure_of(action)))

        match control.command:
            case ConfirmAdapter(digest):
                assert self._runner.adapters is not None
                self._runner.adapters.when_packed(digest, lambda packing: attempt(packing.result))
            case Residency() as residency:
                assert self._runner.sleeper is not None
                attempt(partial(self._runner.sleeper.apply, residency))
            case command:
                attempt(lambda: self._receiver.run(command))


def failure_of(action: Callable[[], object]) -> Failure | None:
    """Calls `action`. It may raise `InvalidRequestError` only if it has changed nothing."""
    try:
        action()
    except InvalidRequestError as error:
        return Failure(str(error), refused=True)
    except Exception as error:
        logger.exception("a control command has failed")
        return Failure(f"{type(error).__name__}: {error}", refused=False)
    return None
