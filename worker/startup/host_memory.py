"""Sizes the KV cache's tier in host memory, by the memory that this process may really use.

In a container the machine's free memory misleads, so cgroup limits (v1 and v2) are read as well.
"""

import re
from contextlib import suppress
from pathlib import Path

import torch

from headrace.config.limits import BLOCK_SIZE
from headrace.config.server_config import ServerConfig
from headrace.ipc.worker_messages import HostMemory
from headrace.worker.models.model import Model
from headrace.worker.startup.cpus import cgroup_folders
from headrace.worker.state.paging import Sizes

_DEFAULT_FRACTION = 0.25  # Of the available memory, for all of a machine's workers together.
# These are round figures for a recent GPU: the arithmetic that it does while a byte crosses the
# bus, and while a load waits for the steps before it.
_FLOPS_PER_BYTE = 2e4
_FLOPS_PER_WAIT = 6e12
# A snapshot of recurrent state is as large for a short prefix as for a long one. If shorter
# prefixes than this were kept, a burst of them would push the long conversations out.
_MIN_SNAPSHOT_TOKENS = 2500


def available_bytes(root: Path = Path("/")) -> int:
    """Returns the memory that the process could still take. Cached files count as free."""
    limits = [_read_number(root / "proc/meminfo", "MemAvailable:") << 10]
    for folder, is_v1 in cgroup_folders("memory", root):
        names = ("limit_in_bytes", "usage_in_bytes") if is_v1 else ("max", "current")
        with suppress(OSError, ValueError):  # There is no such cgroup, or its limit is "max".
            limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
            for field in ("active_file", "inactive_file"):
                with suppress(OSError, ValueError):
                    used -= _read_number(folder / "memory.stat", "total_" * is_v1 + field)
            limits.append(limit - used)
    return max(min(limits), 0)


def _read_number(path: Path, name: str) -> int:
    [number] = re.findall(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE)
    return int(number)


def wanted_bytes(config: ServerConfig, device: torch.device) -> int:
    """Returns the most that this rank's tier may take."""
    if not config.enable_prefix_caching:
        return 0
    if config.kv_offloading_size is not None:
        return int(config.kv_offloading_size * 2**30) // config.tensor_parallel_size
    if device.type != "cuda" or torch.cuda.get_device_properties(device).is_integrated:
        return 0  # The device's memory is the host's already.
    return default_bytes() // config.workers_per_machine


def default_bytes() -> int:
    """Returns the default size of the tiers of all of this machine's workers together."""
    return int(available_bytes() * _DEFAULT_FRACTION)


def describe(nbytes: int, sizes: Sizes, model: Model) -> HostMemory | None:
    """Cuts a tier of `nbytes` into units. Returns None unless a block of each kind fits."""
    blocks = [*sizes.blocks, sizes.state] if sizes.state else sizes.blocks

    def waste(unit: int) -> float:
        return max(-size % unit / size for size in blocks)

    # Large units make for long transfers, but a block wastes the end of its last one.
    candidates = [sizes.aligned(min(blocks) // parts) for parts in (1, 2, 4, 8)]
    unit = next((each for each in candidates if waste(each) < 1 / 8), candidates[-1])
    block_units = [-(-size // unit) for size in blocks]
    if nbytes // unit < sum(block_units):
        return None
    return HostMemory(nbytes // unit, unit, block_units, _min_tokens(sizes, model))


def _min_tokens(sizes: Sizes, model: Model) -> int:
    """Estimates the length from which a prefix is worth keeping, and loading again."""
    if model.device.type != "cuda":
        return BLOCK_SIZE
    tokens, config = _MIN_SNAPSHOT_TOKENS if sizes.state else BLOCK_SIZE, model.config
    ranks = model.ranks.world_size if model.ranks else 1
    per_token = 24 * len(config.layers) * config.hidden_size**2 // ranks
    attention = [layer.attention for layer in config.layers if layer.attention]
    while tokens < config.context_length:
        flops = tokens * per_token + sum(
            2 * tokens * min(tokens, each.window or tokens) * each.heads * each.head_dim
            for each in attention
        )
        nbytes = sizes.state + sum(
            size * min(tokens, window or tokens) // BLOCK_SIZE
            for size, window in zip(sizes.blocks, sizes.windows, strict=True)
        )
        if flops > _FLOPS_PER_WAIT + nbytes * _FLOPS_PER_BYTE:  # Loading beats computing.
            break
        tokens += max(tokens // 8, BLOCK_SIZE)
    return tokens
