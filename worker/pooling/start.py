"""Builds a `PoolingRunner` from the flags and a checkpoint, and gets it ready to serve.

It goes as `startup/build.py` does, but measures nothing: a pooling model does not fill the device,
and a decoder's KV cache has the size that `sizes.py` gives it.
"""

import logging
import time
from contextlib import ExitStack

import torch

from headrace.checkpoint.model_config import ModelConfig
from headrace.checkpoint.sharding import Shard
from headrace.config.server_config import ServerConfig
from headrace.ipc.payloads import Pooling, Sampling
from headrace.ipc.worker_messages import Admission, PoolingRules, Step, StepResult, WorkerReady
from headrace.kernels import reference
from headrace.kernels.backends import ops_for
from headrace.kernels.interface import Ops
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.kv_scales import check_kv_scales
from headrace.worker.loading.weights import Weights
from headrace.worker.models.decoder import Decoder
from headrace.worker.pooling.decoder_pass import DecoderPass, decoder_name
from headrace.worker.pooling.encoder import encoder_name
from headrace.worker.pooling.encoder_pass import EncoderPass
from headrace.worker.pooling.head import Head
from headrace.worker.pooling.pooler import Pooler
from headrace.worker.pooling.runner import PoolingRunner
from headrace.worker.pooling.sizes import choose_cache, working_bytes
from headrace.worker.ranks import Ranks
from headrace.worker.startup import memory, warmup
from headrace.worker.startup.build import explain_out_of_memory, make_sleeper, warn_of_dequantized
from headrace.worker.startup.cpus import usable_cpus
from headrace.worker.startup.limits import describe_limits, fit_context
from headrace.worker.state.capacity import Capacity, choose_capacity, has_fp8_kernels
from headrace.worker.state.paging import Paging

logger = logging.getLogger(__name__)


def start_pooling(
    config: ServerConfig,
    model: ModelConfig,
    device: torch.device,
    ranks: Ranks | None = None,
    restarts: int = 0,
) -> tuple[PoolingRunner, WorkerReady]:
    """Returns a warmed-up runner, and the message that tells a scheduler its limits."""
    assert model.pooling is not None
    started, on_gpu = time.monotonic(), device.type == "cuda"
    threads = config.threads or max(usable_cpus() // config.workers_per_machine, 1)
    capacity = choose_capacity(config, model, device, threads)
    ops = ops_for(device, capacity.dtype, config.deterministic)
    if not on_gpu:
        warmup.start_threads(ops, threads, model_uses_torch=False)

    with explain_out_of_memory(device):
        weights = _open_weights(config, model, capacity, ops, device, ranks)
        forward: EncoderPass | DecoderPass
        if model.encoder:
            forward = EncoderPass(weights, capacity)
        else:
            forward = DecoderPass(Decoder(weights, ranks=ranks), config, capacity)
        head = Head(weights, model.pooling)
        _load([weights.checkpoint, *head.checkpoints], weights, forward)
        paging = Paging(pages=0, page_bytes=0, groups=[], snapshots=0)
        if isinstance(forward, DecoderPass):
            paging = _choose_paging(config, capacity, weights, forward)
            forward.allocate(paging, weights.sleeper)
        pooler = Pooler(model.pooling, head, config.deterministic)
        _warm_up(forward, pooler, ops, capturable=ranks is None or ranks.capturable)

    capacity = fit_context(capacity, paging)
    logger.info(
        "%s in %s, to %s with %s pooling and %s, ready after %.1f s",
        device,
        capacity.dtype + (f" over {config.quantization} weights" if config.quantization else ""),
        model.pooling.task,
        model.pooling.mode,
        f"a KV cache of {paging.nbytes / 2**30:.2f} GiB" if paging.groups else "no KV cache",
        time.monotonic() - started,
    )
    ready = describe_limits(capacity, paging, device, ranks, restarts)
    ready.pooling = PoolingRules(
        reuses_prefixes=model.encoder is None and not pooler.all_tokens,
        trailing_pad=model.pooling.trailing_pad,
    )
    return PoolingRunner(forward, pooler, weights.sleeper), ready


def _open_weights(
    config: ServerConfig,
    model: ModelConfig,
    capacity: Capacity,
    ops: Ops,
    device: torch.device,
    ranks: Ranks | None,
) -> Weights:
    shard = Shard(model)
    if ranks:
        shard = Shard(model, ranks.rank, ranks.world_size, config.enable_expert_parallel)
    checkpoint = Checkpoint(model, encoder_name if model.encoder else decoder_name)
    if config.kv_cache_dtype != "auto":
        check_kv_scales(checkpoint.headers, checkpoint.read_now)
    dtype: torch.dtype = getattr(torch, capacity.dtype)
    keeps_fp8 = has_fp8_kernels(device, dtype)
    return Weights(
        shard,
        ops,
        device,
        dtype,
        config.rounding,
        keeps_fp8,
        checkpoint,
        make_sleeper(config, device),
    )


def _load(
    checkpoints: list[Checkpoint], weights: Weights, forward: EncoderPass | DecoderPass
) -> None:
    """Checks and loads the weights. On a GPU, the kernels compile meanwhile."""
    for checkpoint in checkpoints:
        checkpoint.check()
    warn_of_dequantized(weights)
    on_gpu = weights.device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize()  # The loading threads write through another stream.
    with ExitStack() as loading:
        for index, checkpoint in enumerate(checkpoints):
            loading.enter_context(checkpoint.loading(quiet=index > 0 or weights.shard.rank > 0))
        if on_gpu:
            with weights.ops.compiling():
                warmup.run_kernel_variants(forward.graphs)
    if on_gpu:
        torch.cuda.synchronize()  # The loading threads' last kernels may still be running.


def _choose_paging(
    config: ServerConfig, capacity: Capacity, weights: Weights, forward: DecoderPass
) -> Paging:
    """Returns the pages of a decoder's KV cache, which are the same on every rank."""
    working, model = 0, forward.model
    if weights.device.type == "cuda":
        working = working_bytes(weights.config, capacity, weights.shard.ranks, model.dtype.itemsize)
    available = memory.cache_bytes(config, model, working, weights.sleeper)
    if model.ranks:
        available = model.ranks.min(available)
    return choose_cache(config, weights.device, capacity, available, forward.sizes)


def _warm_up(
    forward: EncoderPass | DecoderPass, pooler: Pooler, ops: Ops, capturable: bool
) -> None:
    """Captures or records the graphs, and runs all that is outside them once."""
    if isinstance(forward, DecoderPass):
        forward.stage(Step([], [], 0, [], [], []))
    if not capturable:
        for graphs in forward.graphs:
            graphs.function(graphs.sizes[0])
    elif forward.hidden.is_cuda:
        warmup.run_kernel_variants(forward.graphs)  # cuBLAS allocates its workspace here.
        torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()
        for graphs in forward.graphs:
            graphs.capture_cuda(pool)
    elif ops is not reference:
        for graphs in forward.graphs:
            graphs.record_cpu()
    text = Admission(1, [0], 1, 0, Sampling(max_tokens=0), pooling=Pooling())
    pooler.admit(text)
    pooler.launch(Step([1], [1], 0, [], [text], []), forward.hidden).add_to(StepResult([]))
