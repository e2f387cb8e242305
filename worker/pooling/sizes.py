"""Sizes a pooling model's KV cache and working memory, for start-up and `startup/estimate.py`.

Such a model takes only what it needs, and `--gpu-memory-utilization` is only a limit.
"""

import torch

from headrace.checkpoint.model_config import ModelConfig
from headrace.config.limits import BLOCK_SIZE, blocks_for
from headrace.config.server_config import ServerConfig
from headrace.worker.startup.memory import choose_paging
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.paging import Paging, Sizes, pages_for_tokens

# Two steps are in flight, and a third's worth covers partly filled blocks and shared prefixes.
_CACHED_STEPS = 3
_STATES = 64  # A model with recurrent layers has room for this many texts and snapshots.


def choose_cache(
    config: ServerConfig, device: torch.device, capacity: Capacity, available: int, sizes: Sizes
) -> Paging:
    """Returns pages for the longest text or a few steps, unless flags or `available` say less."""
    if not (config.kv_cache_tokens or config.kv_cache_memory_bytes):
        blocks = blocks_for(max(capacity.max_model_len, _CACHED_STEPS * capacity.step_tokens))
        enough = blocks * sum(sizes.blocks) + _STATES * sizes.state
        paging = pages_for_tokens(blocks * BLOCK_SIZE, enough, capacity.rows, sizes)
        if paging.nbytes <= available:
            return paging
    return choose_paging(config, device, capacity, available, sizes)


def working_bytes(model: ModelConfig, capacity: Capacity, ranks: int, itemsize: int) -> int:
    """Counts the largest step's activations in an MLP, the pooling's copies, and any rows."""
    assert model.pooling is not None
    size, experts = model.hidden_size, model.experts
    if model.encoder:
        mlp, rows = 3 * model.encoder.intermediate_size, 0
    else:
        routed = experts.top_k * (3 * experts.size // ranks + size) if experts else 0
        mlp = max(3 * it.intermediate_size // ranks + it.sparse * routed for it in model.layers)
        rows = 4 * (2 * capacity.rows + sum(it.rope_dim for it in model.groups))
    copies = 0 if model.pooling.mode in ("cls", "lasttoken") else size * (itemsize + 4)
    per_token = (mlp + 5 * size) * itemsize + copies
    return capacity.largest_step * per_token + capacity.max_model_len * rows
