"""Settles a worker's limits once its cache is sized, whether its model generates or pools."""

import logging
import os
from dataclasses import replace

import torch

from headrace.ipc.worker_messages import WorkerReady
from headrace.worker.ranks import Ranks
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.paging import Paging

logger = logging.getLogger(__name__)


def fit_context(capacity: Capacity, paging: Paging) -> Capacity:
    """Returns the capacity with a context that the KV cache can hold, and warns if it is lower."""
    context = paging.longest_context(capacity.max_model_len)
    if context < capacity.max_model_len:
        logger.warning(
            "the context is lowered from %d to %d tokens, which is all that the KV cache holds",
            capacity.max_model_len,
            context,
        )
    return replace(capacity, max_model_len=context)


def describe_limits(
    capacity: Capacity, paging: Paging, device: torch.device, ranks: Ranks | None, restarts: int
) -> WorkerReady:
    """Returns the fields of `WorkerReady` that every worker has. The others keep their defaults."""
    return WorkerReady(
        pids=ranks.pids if ranks else [os.getpid()],
        device=str(device),
        dtype=capacity.dtype,
        max_model_len=capacity.max_model_len,
        max_num_seqs=capacity.slots,
        max_num_batched_tokens=capacity.step_tokens,
        rows=min(capacity.rows, paging.pages) if paging.snapshots else capacity.rows,
        groups=paging.groups,
        pages=paging.pages,
        restarts=restarts,
        snapshots=paging.snapshots,
    )
