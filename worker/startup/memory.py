"""Divides the memory that the weights leave among recurrent state and the KV cache's groups.

If memory is short, `--max-num-seqs` and the context length are lowered to what fits, with a
warning. All tensor-parallel ranks arrive at the same sizes, since they use the same block ids.
"""

import logging
import re
from dataclasses import replace
from pathlib import Path

import torch

from headrace.checkpoint.model_config import ModelConfig
from headrace.config.limits import BLOCK_SIZE, blocks_for, window_blocks
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError
from headrace.worker.drafting.recurrent_model import RecurrentDrafter
from headrace.worker.models.model import Model
from headrace.worker.runner import Runner
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.kv_cache import StatePool

CPU_CACHE_BYTES = 4 << 30
# This much is left free, because CUDA keeps graphs and compiled kernels outside torch's memory.
DRIVER_BYTES = 1 << 30
_ROW_STATE_FRACTION = 0.5  # The most of the available memory that the rows' state may take.
_SNAPSHOT_FRACTION = 0.25  # The most that snapshots may take of what is left after that.
_SNAPSHOTS_PER_SLOT = 4
_MEMINFO = Path("/proc/meminfo")

logger = logging.getLogger(__name__)


def cache_bytes(config: ServerConfig, model: Model, working_bytes: int = 0) -> int:
    """Returns the memory for the KV cache and recurrent state, if a step needs `working_bytes`."""
    wanted = config.kv_cache_memory_bytes
    if wanted is None:
        return _available_bytes(config, model) - working_bytes
    if model.device.type == "cuda":
        spare = _gpu_memory(model.device)[0] - DRIVER_BYTES - working_bytes
        if wanted > spare:
            raise StartupError(
                f"--kv-cache-memory-bytes {wanted} is more than the {max(spare, 0)} that are left "
                f"on {model.device}"
            )
    return wanted


def _available_bytes(config: ServerConfig, model: Model) -> int:
    """Returns the memory that this worker may still allocate. On a CPU it is a fixed amount.

    On a GPU it is the rest of the worker's share of `--gpu-memory-utilization`, or the GPU's free
    memory if other programs have left less than that.
    """
    if model.device.type != "cuda":
        return CPU_CACHE_BYTES
    num_gpus = torch.cuda.device_count() - int(config.device.partition(":")[2] or 0)
    workers_per_gpu = -(-config.workers_per_machine // num_gpus)
    share = config.gpu_memory_utilization / workers_per_gpu
    free, total = _gpu_memory(model.device)
    return min(int(total * share) - torch.cuda.memory_reserved(), free - DRIVER_BYTES)


def _gpu_memory(device: torch.device) -> tuple[int, int]:
    """Returns the GPU's free and total bytes.

    A GPU such as the GB10 shares the host's memory. CUDA there counts the page cache as used, which
    after reading the weights is most of it, although Linux gives those pages up on demand.
    """
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if torch.cuda.get_device_properties(device).is_integrated:
        [kibibytes] = re.findall(r"MemAvailable: +(\d+) kB", _MEMINFO.read_text())
        free = int(kibibytes) << 10
    return free, total


def _state_bytes(model: ModelConfig | None) -> int:
    """Returns the size of one row's recurrent state in a model, if there is one."""
    return StatePool(model, torch.device("meta")).entry_bytes if model else 0


def fit_slots(
    config: ServerConfig, model: Model, capacity: Capacity, draft: ModelConfig | None = None
) -> Capacity:
    """Returns the capacity with no more slots than there is memory for their recurrent state."""
    state_bytes = _state_bytes(model.config)
    if config.speculative:  # Only rank 0 has a draft model.
        state_bytes += _max_over_ranks(model, _state_bytes(draft))
    if not state_bytes:
        return capacity
    available = _min_over_ranks(model, cache_bytes(config, model))
    slots = max(int(available * _ROW_STATE_FRACTION) // state_bytes, 1)
    if slots >= capacity.slots:
        return capacity
    logger.warning(
        "--max-num-seqs is lowered from %d to %d, as each request has %d MiB of state",
        capacity.slots,
        slots,
        state_bytes >> 20,
    )
    return replace(capacity, slots=slots)


def allocate_caches(
    config: ServerConfig, runner: Runner, capacity: Capacity, available: int
) -> Capacity:
    """Allocates the recurrent state and the KV cache out of `available` bytes.

    Returns the capacity with a context length that the KV cache can hold.
    """
    model, forward, drafter = runner.model, runner.forward, runner.drafter
    if isinstance(drafter, RecurrentDrafter):
        available -= (capacity.rows + 1) * drafter.forward.states.entry_bytes
    available = _min_over_ranks(model, available)
    snapshots = 0
    if state_bytes := forward.states.entry_bytes:
        available -= (capacity.rows + 1) * state_bytes
        snapshots = max(int(available * _SNAPSHOT_FRACTION) // state_bytes, 1)
        snapshots = min(snapshots, _SNAPSHOTS_PER_SLOT * capacity.slots)
        available -= snapshots * state_bytes

    block_bytes = forward.cache.block_bytes[:]
    if drafter:
        block_bytes[drafter.group] += drafter.block_bytes
    # Only rank 0 has a draft model, so its blocks may be the largest.
    block_bytes = [_max_over_ranks(model, size) for size in block_bytes]
    windows = [group.window for group in forward.cache.groups]
    # Every group also has a block 0, for padding.
    num_blocks = divide_blocks(available - sum(block_bytes), block_bytes, windows, capacity)
    if config.kv_cache_tokens:
        num_blocks = [config.kv_cache_tokens // BLOCK_SIZE] * len(block_bytes)
        max_blocks = available // sum(block_bytes) - 1
        if model.device.type == "cuda" and num_blocks[0] > max_blocks:
            raise StartupError(
                f"--kv-cache-tokens {config.kv_cache_tokens} is more than the "
                f"{max(max_blocks, 0) * BLOCK_SIZE} that fit in {config.gpu_memory_utilization} of "
                f"{model.device} (--gpu-memory-utilization)"
            )
    if min(num_blocks) < 1 and config.kv_cache_memory_bytes:
        raise StartupError(
            f"--kv-cache-memory-bytes {config.kv_cache_memory_bytes} is too little for any request"
        )
    if min(num_blocks) < 1:
        raise StartupError(
            f"no memory is left for the KV cache in {config.gpu_memory_utilization} of "
            f"{model.device}; raise --gpu-memory-utilization, or lower --max-num-batched-tokens or "
            "--max-num-seqs"
        )

    forward.allocate(num_blocks, capacity.rows, snapshots)
    if drafter:
        drafter.allocate(num_blocks[drafter.group])
    return _fit_context(capacity, num_blocks, windows)


def divide_blocks(
    available: int, block_bytes: list[int], windows: list[int | None], capacity: Capacity
) -> list[int]:
    """Returns how many blocks each cache group gets out of `available` bytes.

    All groups get the same number, unless the model has both sliding-window and full-attention
    groups. The windowed groups may then get fewer, and the others get the memory that this frees.
    """
    equal_blocks = available // sum(block_bytes)
    full_bytes = sum(
        size for size, window in zip(block_bytes, windows, strict=True) if window is None
    )
    windowed_bytes = sum(block_bytes) - full_bytes
    if not (full_bytes and windowed_bytes):
        return [equal_blocks] * len(block_bytes)

    # A full batch holds a window for each slot, and the tokens of the two steps in flight.
    batch_blocks = capacity.slots * window_blocks(max(filter(None, windows)))
    batch_blocks += 2 * capacity.step_tokens // BLOCK_SIZE
    # Full attention comes first until it holds one whole context, or half of the memory.
    context_bytes = blocks_for(capacity.max_model_len) * full_bytes
    left_for_windows = max(available - context_bytes, available // 2)
    windowed_blocks = min(equal_blocks, batch_blocks, left_for_windows // windowed_bytes)
    full_blocks = (available - windowed_blocks * windowed_bytes) // full_bytes
    return [windowed_blocks if window else full_blocks for window in windows]


def _fit_context(capacity: Capacity, num_blocks: list[int], windows: list[int | None]) -> Capacity:
    """Returns the capacity with a context no longer than every group can hold for one request."""
    limits = [
        count * BLOCK_SIZE
        for count, window in zip(num_blocks, windows, strict=True)
        if window is None or count < window_blocks(window)  # A whole window serves any length.
    ]
    context = min([capacity.max_model_len, *limits])
    if context < capacity.max_model_len:
        logger.warning(
            "the context is lowered from %d to %d tokens, which is all that the KV cache holds",
            capacity.max_model_len,
            context,
        )
    return replace(capacity, max_model_len=context)


def _min_over_ranks(model: Model, number: int) -> int:
    return model.ranks.min(number) if model.ranks else number


def _max_over_ranks(model: Model, number: int) -> int:
    return -_min_over_ranks(model, -number)
