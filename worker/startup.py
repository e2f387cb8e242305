"""From flags and a checkpoint to a runner that will never compile or run out of memory."""

import logging
import time
from dataclasses import replace

import torch

from headrace.config import ServerConfig
from headrace.errors import StartupError
from headrace.kernels.interface import ops_for
from headrace.model_config import ModelConfig
from headrace.parallelism import Share
from headrace.protocol import BLOCK_SIZE
from headrace.worker.capacity import Capacity, choose_capacity, choose_device
from headrace.worker.cpus import usable_cpus
from headrace.worker.drafting.draft_model import fit_to_target
from headrace.worker.grammar import GrammarCompiler
from headrace.worker.models.decoder import Decoder
from headrace.worker.ranks import Ranks
from headrace.worker.runner import Runner
from headrace.worker.warmup import (
    calibrate,
    capture_graphs,
    compile_kernels,
    record_tapes,
    reserve,
    run_each_once,
    start_threads,
    working_bytes,
)
from headrace.worker.weights import Weights

CPU_CACHE_BYTES = 4 << 30
# CUDA keeps graphs and compiled kernels outside torch's memory.
DRIVER_BYTES = 1 << 30

logger = logging.getLogger(__name__)


def start_runner(
    config: ServerConfig,
    model: ModelConfig,
    compiler: GrammarCompiler | None,
    draft: ModelConfig | None = None,
    device: torch.device | None = None,
    ranks: Ranks | None = None,
) -> tuple[Runner, Capacity]:
    """Only rank 0 has a compiler or a draft model."""
    device = device or choose_device(config)
    try:
        return _start(config, model, compiler, draft, device, ranks)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory; free some, or lower --max-num-batched-tokens, "
            f"--max-num-seqs or --gpu-memory-utilization ({str(error).split('. If ')[0]})"
        ) from None


def _start(
    config: ServerConfig,
    model: ModelConfig,
    compiler: GrammarCompiler | None,
    draft: ModelConfig | None,
    device: torch.device,
    ranks: Ranks | None,
) -> tuple[Runner, Capacity]:
    started, on_gpu = time.monotonic(), device.type == "cuda"
    capacity = choose_capacity(config, model, device)
    ops = ops_for(device, capacity.dtype, config.deterministic)
    dtype, share = (
        getattr(torch, capacity.dtype),
        Share(model, *((ranks.rank, ranks.count) if ranks else ())),
    )
    if not on_gpu:
        start_threads(ops, config.threads or max(usable_cpus() // config.neighbours, 1))
    weights = Weights(share, ops, device, dtype, config.quantization)
    if on_gpu:
        reserve(weights.stored_bytes // share.ranks)
    decoder = Decoder(weights, capacity.max_model_len, ranks=ranks)
    weights.check()
    drafting = None
    if draft:
        small = Weights(Share(fit_to_target(draft, model)), ops, device, dtype, config.quantization)
        drafting = Decoder(small, capacity.max_model_len, model.vocab_size)
        small.check()
        with small.loading():
            pass
    runner = Runner(decoder, capacity, compiler, config, drafting)
    with weights.loading():
        if on_gpu:
            compile_kernels(runner)
    logger.info("weights and kernels ready after %.1f s", time.monotonic() - started)

    if on_gpu:
        reserved, working = working_bytes(runner)
        spare = _spare_gpu_bytes(config.gpu_memory_utilization / _sharers(config)) - working
    else:
        spare = CPU_CACHE_BYTES
    block_bytes = runner.forward.cache.block_bytes
    if runner.drafter:
        block_bytes += runner.drafter.forward.cache.block_bytes
    blocks = spare // block_bytes - 1
    blocks = ranks.least(blocks) if ranks else blocks
    if config.kv_cache_tokens:
        if on_gpu and config.kv_cache_tokens // BLOCK_SIZE > blocks:
            raise StartupError(
                f"--kv-cache-tokens {config.kv_cache_tokens} is more than the "
                f"{max(blocks, 0) * BLOCK_SIZE} that fit in {config.gpu_memory_utilization} of "
                f"{device} (--gpu-memory-utilization)"
            )
        blocks = config.kv_cache_tokens // BLOCK_SIZE
    if blocks < 1:
        raise StartupError(
            f"no memory is left for the KV cache in {config.gpu_memory_utilization} of {device}; "
            "raise --gpu-memory-utilization, or lower --max-num-batched-tokens or --max-num-seqs"
        )
    if blocks * BLOCK_SIZE < capacity.max_model_len:
        logger.warning(
            "the context is lowered from %d to %d tokens, which is all that the KV cache holds",
            capacity.max_model_len,
            blocks * BLOCK_SIZE,
        )
        capacity = replace(capacity, max_model_len=blocks * BLOCK_SIZE)
    runner.forward.allocate(blocks)
    if runner.drafter:
        runner.drafter.allocate(blocks)
    if ranks and not ranks.capturable:
        run_each_once(runner)
    elif on_gpu:
        capture_graphs(runner, reserved)
    else:
        record_tapes(runner)
    if config.speculative and not config.num_speculative_tokens:
        calibrate(runner, capacity.drafting_tokens)
    logger.info(
        "%s in %s with a KV cache of %d tokens (%.2f GiB), ready after %.1f s",
        device,
        capacity.dtype + f" over {config.quantization} weights" * bool(config.quantization),
        blocks * BLOCK_SIZE,
        blocks * block_bytes / 2**30,
        time.monotonic() - started,
    )
    return runner, capacity


def _sharers(config: ServerConfig) -> int:
    """How many of our workers one GPU may have."""
    gpus = torch.cuda.device_count() - int(config.device.partition(":")[2] or 0)
    return -(-config.neighbours // gpus)


def _spare_gpu_bytes(utilization: float) -> int:
    """What is left of our share of the card, or of the card itself if others use it too."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return min(int(total * utilization) - torch.cuda.memory_reserved(), free - DRIVER_BYTES)
