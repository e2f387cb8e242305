"""Gives the memory that the weights leave to the KV cache and the recurrent state, as one budget.

If memory is short, the context length is lowered to what fits, with a warning. All tensor-parallel
ranks arrive at the same sizes, since one scheduler places the blocks of them all.
"""

import logging
import re
from dataclasses import replace
from pathlib import Path

import torch

from headrace.checkpoint.model_config import ModelConfig
from headrace.config.limits import BLOCK_SIZE
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError
from headrace.worker.drafting.draft_model import ModelDrafter
from headrace.worker.models.model import Model
from headrace.worker.runner import Runner
from headrace.worker.sleep.sleeper import Sleeper
from headrace.worker.startup import host_memory
from headrace.worker.startup.limits import fit_context
from headrace.worker.state.cache_memory import CacheMemory, Part, measure
from headrace.worker.state.capacity import Capacity, has_fp8_kernels
from headrace.worker.state.host_cache import CHUNK_BYTES, HostCache
from headrace.worker.state.kv_cache import StatePool
from headrace.worker.state.paging import Paging, Sizes, divide_memory, pages_for_tokens

CPU_CACHE_BYTES = 4 << 30
# This much is left free, because CUDA keeps graphs and compiled kernels outside torch's memory.
DRIVER_BYTES = 1 << 30
# The most of the memory that a draft model's recurrent state may take.
_DRAFT_STATE_FRACTION = 0.25
_LM_HEAD_COPY_FRACTION = 1 / 32
_MEMINFO = Path("/proc/meminfo")

logger = logging.getLogger(__name__)


def cache_bytes(
    config: ServerConfig, model: Model, working_bytes: int = 0, sleeper: Sleeper | None = None
) -> int:
    """Returns the memory for the KV cache and recurrent state, if a step needs `working_bytes`."""
    wanted = config.kv_cache_memory_bytes
    if wanted is None:
        return available_bytes(config, model, sleeper) - working_bytes
    if model.device.type == "cuda":
        spare = gpu_memory(model.device)[0] - DRIVER_BYTES - working_bytes
        if wanted > spare:
            raise StartupError(
                f"--kv-cache-memory-bytes {wanted} is more than the {max(spare, 0)} that are left "
                f"on {model.device}"
            )
    return wanted


def available_bytes(config: ServerConfig, model: Model, sleeper: Sleeper | None = None) -> int:
    """Returns the memory that this worker may still allocate. On a CPU it is a fixed amount.

    On a GPU it is the rest of the worker's share of `--gpu-memory-utilization`, or the GPU's free
    memory if other programs have left less than that.
    """
    if model.device.type != "cuda":
        return CPU_CACHE_BYTES
    num_gpus = torch.cuda.device_count() - int(config.device.partition(":")[2] or 0)
    workers_per_gpu = -(-config.workers_per_machine // num_gpus)
    share = config.gpu_memory_utilization / workers_per_gpu
    free, total = gpu_memory(model.device)
    held = torch.cuda.memory_reserved() + (sleeper.gpu_bytes if sleeper else 0)
    return min(int(total * share) - held, free - DRIVER_BYTES)


def gpu_memory(device: torch.device) -> tuple[int, int]:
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


def drafts_with_fp8_lm_head(model: ModelConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether the device can read an FP8 copy of the LM head, and has room to spare."""
    if not has_fp8_kernels(device, dtype):
        return False
    return lm_head_copy_bytes(model, torch.cuda.get_device_properties(device).total_memory) > 0


def lm_head_copy_bytes(model: ModelConfig, gpu_bytes: int) -> int:
    """Returns the size of that copy, or zero if a GPU of `gpu_bytes` is too small for one."""
    nbytes = model.vocab_size * model.hidden_size
    return nbytes if nbytes <= gpu_bytes * _LM_HEAD_COPY_FRACTION else 0


def fit_slots(
    config: ServerConfig,
    model: Model,
    capacity: Capacity,
    draft: ModelConfig | None,
    sleeper: Sleeper | None = None,
) -> Capacity:
    """Returns the capacity with no more slots than a draft model's recurrent state has room for.

    That state is set aside for every row. The target's takes memory only while its request runs.
    """
    if not config.speculates:
        return capacity
    own_bytes = StatePool(draft, torch.device("meta")).entry_bytes if draft else 0
    if not (state_bytes := _max_over_ranks(model, own_bytes)):  # Only rank 0 has a draft model.
        return capacity
    available = _min_over_ranks(model, cache_bytes(config, model, sleeper=sleeper))
    slots = max(int(available * _DRAFT_STATE_FRACTION) // state_bytes, 1)
    if slots >= capacity.slots:
        return capacity
    logger.warning(
        "--max-num-seqs is lowered from %d to %d, as each request has %d MiB of draft state",
        capacity.slots,
        slots,
        state_bytes >> 20,
    )
    return replace(capacity, slots=slots)


def allocate_caches(
    config: ServerConfig, runner: Runner, capacity: Capacity, available: int
) -> Capacity:
    """Allocates all caches out of `available` bytes, and sets up their tier in host memory.

    Returns the capacity with a context length that the KV cache can hold.
    """
    model, forward, drafter = runner.model, runner.forward, runner.drafter
    tensors = zip(forward.cache.pools, runner.arena.rows.block_tables, strict=True)
    parts = [Part(pool, *each) for pool, each in enumerate(tensors)]
    if drafter:
        tensors = zip(drafter.cache.pools, runner.arena.draft_tables, strict=True)
        parts += [Part(drafter.group, *each) for each in tensors]
    own = measure(parts, [group.window for group in model.config.groups], forward.states)
    # Only rank 0 has a draft model, so its blocks may be the largest.
    blocks = [_max_over_ranks(model, size) for size in own.blocks]
    sizes = replace(own, blocks=blocks, alignment=_max_over_ranks(model, own.alignment))
    host_bytes = _min_over_ranks(model, host_memory.wanted_bytes(config, model.device))

    if isinstance(drafter, ModelDrafter):
        available -= (capacity.rows + 1) * drafter.forward.states.entry_bytes
    if model.device.type == "cuda" and not config.kv_cache_memory_bytes:
        # Copies to the host pass through a chunk of memory, and moves through a page.
        available -= CHUNK_BYTES * bool(host_bytes) + divide_memory(available, sizes).page_bytes
    available = _min_over_ranks(model, available)
    paging = choose_paging(config, model.device, capacity, available, sizes)

    runner.memory = memory = CacheMemory(paging, sizes, parts, runner.sleeper)
    forward.cache.bind(memory.pools[: len(paging.groups)])
    if sizes.state:
        forward.states.bind(memory.states())
    if drafter:
        drafter.cache.bind(memory.pools[len(paging.groups) :])
    if isinstance(drafter, ModelDrafter):
        drafter.prepare_memory()
    runner.host = None
    if host := host_memory.describe(host_bytes, sizes, model):
        rank = model.ranks.rank if model.ranks else 0
        runner.host = HostCache(memory, host, rank, host_memory.available_bytes)
    elif host_bytes and config.kv_offloading_size:
        logger.warning("--kv-offloading-size is too small to hold anything, so it is off")

    return fit_context(capacity, paging)


def choose_paging(
    config: ServerConfig, device: torch.device, capacity: Capacity, available: int, sizes: Sizes
) -> Paging:
    """Returns the pages that the flags ask for, or explains why they do not fit."""
    paging = divide_memory(available, sizes)
    if tokens := config.kv_cache_tokens:
        if device.type != "cuda":  # A CPU's budget is only a default for the KV cache.
            available += tokens // BLOCK_SIZE * sum(sizes.blocks)
        paging = pages_for_tokens(tokens, available, capacity.rows, sizes)
        if device.type == "cuda" and paging.nbytes > available:
            most = max((available - 3 * sizes.state) // sum(sizes.blocks) - 1, 0) * BLOCK_SIZE
            raise StartupError(
                f"--kv-cache-tokens {tokens} is more than the {most} or so that fit in "
                f"{config.gpu_memory_utilization} of {device} (--gpu-memory-utilization)"
            )
    if all(group.blocks for group in paging.groups):
        return paging
    if config.kv_cache_memory_bytes:
        raise StartupError(
            f"--kv-cache-memory-bytes {config.kv_cache_memory_bytes} is too little for any request"
        )
    raise StartupError(
        f"no memory is left for the KV cache in {config.gpu_memory_utilization} of "
        f"{device}; raise --gpu-memory-utilization, or lower --max-num-batched-tokens or "
        "--max-num-seqs"
    )


def _min_over_ranks(model: Model, number: int) -> int:
    return model.ranks.min(number) if model.ranks else number


def _max_over_ranks(model: Model, number: int) -> int:
    return -_min_over_ranks(model, -number)
