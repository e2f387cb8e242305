"""Gathers the replies to a call to a pooling model, for `Client` and `AsyncClient`."""

from headrace.client.connection import Reply, expect
from headrace.errors import InvalidRequestError
from headrace.ipc.client_messages import Pieces, Pool, PooledRows
from headrace.pooling import Classification, Pooled, Ranked


class RowCollector:
    """Joins the rows of one call as they arrive."""

    def __init__(self) -> None:
        self._values = bytearray()
        self._counts: list[int] = []
        self._token_ids: list[list[int]] = []

    def add(self, reply: Reply) -> Pooled | None:
        """Returns the call's result once this is its last reply. Raises the reply if it failed."""
        if isinstance(reply, Pieces):  # The frontend only probes whether the client is there.
            return None
        rows = expect(reply, PooledRows)
        self._values += rows.values
        self._counts += rows.prompt_tokens
        self._token_ids += rows.prompt_token_ids or ()
        if not rows.done:
            return None
        import numpy as np  # Every server process imports this package, and most need no numpy.

        values = np.frombuffer(self._values, "<f4").reshape(len(self._counts), -1)
        return Pooled(values, self._counts, self._token_ids or None, rows.labels)


def check_top_n(top_n: int | None) -> None:
    if top_n is not None and top_n < 0:
        raise InvalidRequestError(f"top_n must be at least 0, not {top_n}", "top_n")


def best_first(request: Pool, pooled: Pooled, top_n: int | None) -> list[Ranked]:
    """Returns the request's documents by falling score. Equal scores keep their order."""
    scores = pooled.values[:, 0].tolist()
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: top_n or None]
    return [Ranked(index, scores[index], str(request.inputs[index])) for index in order]


def classifications(pooled: Pooled) -> list[Classification]:
    return [Classification(pooled.labels[row.argmax()], row.tolist()) for row in pooled.values]
