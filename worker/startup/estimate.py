"""Estimates how a worker would divide its memory, for `headrace check`. It runs as a process.

The caches are sized by the worker's own code, on torch's meta device. The weights are counted from
the configuration, and a step's working memory, which a real start measures, comes from a formula.
"""

from pathlib import Path

import torch
from msgspec.structs import replace

from headrace.checkpoint.model_config import ModelConfig, read_settings
from headrace.checkpoint.sharding import Shard
from headrace.config.limits import BLOCK_SIZE
from headrace.errors import StartupError
from headrace.ipc.check_messages import Facts, Question, answer
from headrace.worker.pooling import sizes as pooling_sizes
from headrace.worker.startup.memory import CPU_CACHE_BYTES, DRIVER_BYTES, choose_paging
from headrace.worker.startup.weight_sizes import weight_bytes
from headrace.worker.state.cache_memory import Part, measure
from headrace.worker.state.capacity import (
    Capacity,
    choose_capacity,
    choose_device,
    has_fp8_kernels,
)
from headrace.worker.state.kv_cache import KvCache, StatePool
from headrace.worker.vision.tower import tower_sizes

_META = torch.device("meta")


def estimate(question: Question, facts: Facts) -> None:
    config, model, total = question.config, question.model, question.gpu_bytes
    if total is None:
        device = choose_device(config)
        capacity = choose_capacity(config, model, device)
        name, keeps_fp8 = "the CPU", has_fp8_kernels(device, getattr(torch, capacity.dtype))
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            name = f"{torch.cuda.get_device_name(device)} with {_size(total)}"
    else:
        # Such a GPU is taken to have FP8, and torch cannot be asked about it.
        device, name, keeps_fp8 = torch.device("cuda"), f"a GPU with {_size(total)}", True
        without_fp8 = replace(config, kv_cache_dtype="auto")
        if config.quantization == "fp8":
            without_fp8 = replace(without_fp8, quantization=None)
        capacity = choose_capacity(without_fp8, model, device)
    ranks = config.tensor_parallel_size
    each = f" on each of {ranks} ranks" if ranks > 1 else ""
    facts["Device"] = f"{name}, in {capacity.dtype}"
    if not model.native:
        facts["Memory"] = "is not estimated for a model that runs through transformers' code"
        return

    dtype: torch.dtype = getattr(torch, capacity.dtype)
    settings = read_settings(Path(model.folder), config.hf_overrides).get("quantization_config")
    keeps_fp8 &= dtype.itemsize == 2 and not config.deterministic
    used = weight_bytes(model, settings, dtype.itemsize, config.rounding, bool(total), keeps_fp8)
    used //= ranks
    stored = model.quantization.names[0] if model.quantization else None
    formats = " and ".join(dict.fromkeys(filter(None, (stored, config.rounding))))
    facts["Weights"] = f"about {_size(used)}{each}" + (f", as {formats}" if formats else "")
    working = _working_bytes(model, capacity, ranks, dtype)
    if model.vision:
        tower = _tower_bytes(model, capacity, dtype if total else torch.float32)
        facts["Tower"] = f"about {_size(tower)} at its peak, which --language-model-only saves"
        used += tower
    if config.speculative or config.lora_modules or config.allow_runtime_lora_updating:
        facts["Unchecked"] = "drafts and adapters, which take memory too"

    available = config.kv_cache_memory_bytes or CPU_CACHE_BYTES
    if total:
        share = min(int(total * config.gpu_memory_utilization), total - DRIVER_BYTES)
        left = (total - DRIVER_BYTES if config.kv_cache_memory_bytes else share) - used - working
        available = config.kv_cache_memory_bytes or left
        if not 0 < available <= left:
            raise StartupError(
                f"the model needs about {_size(max(available, 0) - left)} more on each GPU; try "
                "--tensor-parallel-size, or a quantized checkpoint or --quantization"
            )
    cache = 0
    if model.encoder:
        facts["KV cache"] = "none, as the model is an encoder"
        facts["Context"] = f"{capacity.max_model_len:,} tokens"
    else:
        cache = _describe_cache(question, capacity, device, available, facts)
    if model.pooling:
        facts["Memory"] = f"about {_size(used + working + cache)}{each} in all, and no more"


def _describe_cache(
    question: Question, capacity: Capacity, device: torch.device, available: int, facts: Facts
) -> int:
    """Adds the cache's size and the context to `facts`, and returns the cache's bytes."""
    config = question.config
    local = Shard(question.model, 0, config.tensor_parallel_size).local
    dtype = torch.uint8 if config.kv_cache_dtype != "auto" else getattr(torch, capacity.dtype)
    pools = KvCache(local, _META, dtype).pools
    parts = [Part(index, pool, table=pool) for index, pool in enumerate(pools)]
    sizes = measure(parts, [group.window for group in local.groups], StatePool(local, _META))
    choose = pooling_sizes.choose_cache if question.model.pooling else choose_paging
    paging = choose(config, device, capacity, available, sizes)
    full = [group for group in paging.groups if group.window is None]
    tokens = min(group.blocks for group in full or paging.groups) * BLOCK_SIZE
    facts["KV cache"] = f"about {tokens:,} tokens in {_size(paging.nbytes)}"
    if sizes.state:
        facts["KV cache"] += f", of which each request's state takes {_size(sizes.state)}"
    context = paging.longest_context(capacity.max_model_len)
    facts["Context"] = f"{context:,} tokens"
    if context < capacity.max_model_len:
        facts["Context"] += f", lowered from {capacity.max_model_len:,} to fit the KV cache"
    return paging.nbytes


def _working_bytes(model: ModelConfig, capacity: Capacity, ranks: int, dtype: torch.dtype) -> int:
    """Counts the largest step's activations in an MLP, two copies of its logits, and the rows."""
    if model.pooling:
        return pooling_sizes.working_bytes(model, capacity, ranks, dtype.itemsize)
    experts, hidden = model.experts, model.hidden_size
    routed = experts.top_k * (3 * experts.size // ranks + hidden) if experts else 0
    mlp = max(3 * each.intermediate_size // ranks + each.sparse * routed for each in model.layers)
    values = capacity.largest_step * (mlp + 4 * hidden)
    words = 2 * capacity.slots * model.vocab_size + capacity.rows * capacity.max_model_len
    return values * dtype.itemsize + 4 * words


def _tower_bytes(model: ModelConfig, capacity: Capacity, dtype: torch.dtype) -> int:
    from headrace.worker.vision.networks import build_network  # This import takes seconds.

    assert model.vision is not None
    with _META:
        network = build_network(model.vision.config_json)
    parameters = sum(each.numel() for each in network.parameters())
    sizes = tower_sizes(model, capacity, parameters, dtype)
    return sizes.held_bytes + sizes.working_bytes


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"


if __name__ == "__main__":
    answer(estimate)
