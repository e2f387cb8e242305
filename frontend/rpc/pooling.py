"""Serves the client library's calls to a pooling model."""

from headrace.frontend.pooling.inputs import Inputs
from headrace.frontend.rpc.peer import Peer
from headrace.frontend.served_models import ServedModels
from headrace.ipc.client_messages import Pool, PooledRows
from headrace.pooling import MODEL_TASKS


async def serve_pool(models: ServedModels, peer: Peer, message: Pool, size: int) -> PooledRows:
    """Runs a call of `size` bytes and sends its rows, except the last message, which it returns."""
    call = peer.calls[message.call]
    processor = models.choose(message.model, MODEL_TASKS[message.task])
    queries = None if message.queries is None else Inputs("queries", message.queries)
    inputs = Inputs("input" if queries is None else "documents", message.inputs)
    async with processor.intake.preparing(size):
        job = await processor.pooling.prepare(message.task, message.params, inputs, queries)
    with processor.pooling.start(job) as run:
        call.generation = run
        if call.cancelled:
            run.cancel()
        start = 0
        while True:
            await peer.caught_up.wait()
            rows = await run.read()
            tokens = [job.tokens_of(index) for index in range(start, start + len(rows))]
            ids = tokens if message.return_token_ids else None
            reply = PooledRows(message.call, rows.tobytes(), list(map(len, tokens)), ids, run.done)
            if run.done:
                reply.labels = processor.pooling.labels
                return reply
            peer.send(reply)
            start += len(rows)
