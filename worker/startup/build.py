"""Builds a `Runner` from the flags and a checkpoint, and gets it ready to serve.

Start-up allocates the weights, compiles the kernels while the weights load, measures the memory
that a step needs, gives the rest to the KV cache, and captures the graphs. After that, no step
compiles a kernel or runs out of memory.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from msgspec.structs import replace

from headrace.checkpoint.model_config import ModelConfig
from headrace.checkpoint.pooling.config import PoolingConfig
from headrace.checkpoint.sharding import Shard
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError
from headrace.kernels.backends import ops_for
from headrace.kernels.interface import Ops
from headrace.worker.drafting.draft_model import fit_to_target
from headrace.worker.drafting.heads.head import DraftHead, TargetTables
from headrace.worker.drafting.heads.table import HEADS
from headrace.worker.grammar.compiler import GrammarCompiler
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.kv_scales import check_kv_scales
from headrace.worker.loading.weights import Weights
from headrace.worker.models.decoder import Decoder
from headrace.worker.models.model import Model
from headrace.worker.pooling.head import Head
from headrace.worker.pooling.pooler import Pooler
from headrace.worker.ranks import Ranks
from headrace.worker.runner import Runner
from headrace.worker.sleep.sleeper import Sleeper
from headrace.worker.startup import host_memory, memory, warmup
from headrace.worker.startup.cpus import usable_cpus
from headrace.worker.startup.default_head import load_default_head
from headrace.worker.state.capacity import (
    Capacity,
    choose_capacity,
    choose_device,
    has_fp8_kernels,
)
from headrace.worker.updating.live_weights import LiveWeights
from headrace.worker.vision.tower import Tower

logger = logging.getLogger(__name__)


def start_runner(
    config: ServerConfig,
    model: ModelConfig,
    compiler: GrammarCompiler | None,
    draft: ModelConfig | None = None,
    device: torch.device | None = None,
    ranks: Ranks | None = None,
) -> tuple[Runner, Capacity]:
    """Returns a warmed-up runner and its final limits. Only rank 0 has a `compiler`, and drafts."""
    started = time.monotonic()
    device = device or choose_device(config)
    on_gpu = device.type == "cuda"
    threads = config.threads or max(usable_cpus() // config.workers_per_machine, 1)
    capacity = choose_capacity(config, model, device, threads)
    ops = ops_for(device, capacity.dtype, config.deterministic)
    if not on_gpu:
        warmup.start_threads(ops, threads, model_uses_torch=not model.native)

    sleeper = make_sleeper(config, device)
    with explain_out_of_memory(device):
        with ExitStack() as loading:  # The weights load in the background until this block ends.
            weights = LiveWeights(model, device, config.kv_cache_dtype != "auto")
            loader = _ModelLoader(config, capacity, ops, device, loading, weights, sleeper)
            target = loader.load(model, ranks=ranks)
            head = draft.head if draft else None
            draft_model: Model | DraftHead | None = None
            if draft and (compiler or (head and head.sharded)):
                draft = fit_to_target(draft, target.config)
                if head:
                    draft_model = loader.load_head(draft, target, model)
                else:
                    draft_model = loader.load(draft, model.vocab_size)
            elif own := load_default_head(config, model, target, capacity, loader.load_head):
                config, draft_model, head = replace(config, speculative="mtp"), own, own.settings
                capacity = choose_capacity(config, model, device, threads)
            loader.start_loading()
            if sleeper:  # Or later tensors would pin the segments that the matrices have left.
                torch.cuda.empty_cache()
            capacity = memory.fit_slots(config, target, capacity, draft, sleeper)
            tower = Tower(model, capacity, device, threads) if model.vision else None
            runner = Runner(
                target, capacity, compiler, config, draft_model, head, tower, loader.pooler
            )
            runner.weights, runner.sleeper, weights.tower = weights, sleeper, tower
            if on_gpu:
                warmup.compile_kernels(runner)
        if on_gpu:
            torch.cuda.synchronize()  # The loading threads' last kernels may still be running.
        logger.info("weights and kernels ready after %.1f s", time.monotonic() - started)

        segment_bytes, working_bytes = warmup.profile_memory(runner) if on_gpu else (0, 0)
        if tower and on_gpu:
            working_bytes += (tower_bytes := tower.working_bytes + tower.held_bytes)
            logger.info(
                "the vision tower takes %.1f GiB from the KV cache; --language-model-only saves it",
                tower_bytes / 2**30,
            )
        cache_bytes = memory.cache_bytes(config, target, working_bytes, sleeper)
        capacity = memory.allocate_caches(config, runner, capacity, cache_bytes)

        if not model.native or (ranks and not ranks.capturable):
            warmup.warm_up_eager(runner)
        elif on_gpu:
            warmup.capture_cuda_graphs(runner, segment_bytes)
        else:
            warmup.record_cpu_graphs(runner)
        if config.speculates and not config.num_speculative_tokens:
            warmup.calibrate_speculation(runner, capacity.drafting_tokens)

    host = runner.host.spec if runner.host else None
    quantization = f" over {config.quantization} weights" if config.quantization else ""
    logger.info(
        "%s in %s with a KV cache of %s tokens (%.2f GiB%s), ready after %.1f s",
        device,
        capacity.dtype + quantization,
        runner.memory.paging.tokens,
        runner.memory.buffer.nbytes / 2**30,
        f", and up to {host.units * host.unit_bytes / 2**30:.2f} GiB on the host" if host else "",
        time.monotonic() - started,
    )
    return runner, capacity


def make_sleeper(config: ServerConfig, device: torch.device) -> Sleeper | None:
    return Sleeper.for_device(device, host_memory.available_bytes) if config.may_sleep else None


class _ModelLoader:
    """Creates models whose weights have been loaded by the time that `loading` is closed."""

    def __init__(
        self,
        config: ServerConfig,
        capacity: Capacity,
        ops: Ops,
        device: torch.device,
        loading: ExitStack,
        live_weights: LiveWeights,
        sleeper: Sleeper | None,
    ) -> None:
        self._config, self._ops, self._device = config, ops, device
        self._dtype: torch.dtype = getattr(torch, capacity.dtype)
        self._max_model_len = capacity.max_model_len
        self._loading, self._live_weights, self._sleeper = loading, live_weights, sleeper
        self._checkpoints: list[tuple[Checkpoint, bool]] = []  # With whether to load it quietly.
        self.pooler: Pooler | None = None
        """`load` sets this for a model that `also_pools`."""

    def load(
        self, model: ModelConfig, vocab_size: int | None = None, ranks: Ranks | None = None
    ) -> Model:
        """Allocates a model and checks its checkpoint, which `start_loading` will read."""
        ops, device, dtype = self._ops, self._device, self._dtype
        if not model.native:
            # The import is slow, as it loads transformers.
            from headrace.worker.models.fallback import FallbackModel

            return FallbackModel(model, ops, device, dtype, self._max_model_len)
        shard = Shard(model)
        if ranks:
            shard = Shard(model, ranks.rank, ranks.world_size, self._config.enable_expert_parallel)
        weights = self._open(shard)
        if device.type == "cuda" and not self._sleeper:
            warmup.reserve_segment(weights.min_bytes // shard.ranks)
        decoder = Decoder(weights, vocab_size, ranks)
        if self._config.kv_cache_dtype != "auto":
            check_kv_scales(weights.checkpoint.headers, weights.checkpoint.read_now)
        if model.also_pools:
            self._load_pooler(weights, model.also_pools)
        weights.checkpoint.check()
        self._live_weights.add(weights, is_own=vocab_size is None)
        warn_of_dequantized(weights)
        self._checkpoints.append((weights.checkpoint, shard.rank > 0))
        return decoder

    def load_head(self, head: ModelConfig, target: Model, whole_target: ModelConfig) -> DraftHead:
        """Does the same for a draft head of `target`, which is a shard of `whole_target`."""
        assert head.head is not None and isinstance(target, Decoder)
        ranks = target.ranks if head.head.sharded else None
        weights = self._open(Shard(head, ranks.rank, ranks.world_size) if ranks else Shard(head))
        fp8 = not target.lm_head.grouped and memory.drafts_with_fp8_lm_head(
            whole_target, self._device, self._dtype
        )
        copies = not ranks and (target.ranks or fp8)
        tables = self._open(Shard(whole_target)) if copies else None
        head_class, _ = HEADS[head.head.kind]
        draft_head = head_class(weights, TargetTables(target, tables, fp8))
        weights.checkpoint.check()
        if tables and not tables.matrices:  # The head has borrowed nothing that needs a copy.
            tables = None
        for each in filter(None, (weights, tables)):
            is_own = each.config.folder == whole_target.folder
            self._live_weights.add(each, is_own, is_copy=each is tables)
            warn_of_dequantized(each)
            self._checkpoints.append((each.checkpoint, True))
        return draft_head

    def _load_pooler(self, weights: Weights, pooling: PoolingConfig) -> None:
        head = Head(weights, pooling)
        self.pooler = Pooler(pooling, head, self._config.deterministic)
        for checkpoint in head.checkpoints:
            checkpoint.check()
            self._checkpoints.append((checkpoint, True))

    def _open(self, shard: Shard) -> Weights:
        device, dtype = self._device, self._dtype
        keeps_fp8 = has_fp8_kernels(device, dtype)
        return Weights(
            shard, self._ops, device, dtype, self._config.rounding, keeps_fp8, sleeper=self._sleeper
        )

    def start_loading(self) -> None:
        """Starts to load the weights of all that has been allocated."""
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # The loading threads write through another stream.
        for checkpoint, quiet in self._checkpoints:
            if not self._config.controllable:  # The loaders will never run again.
                self._loading.callback(checkpoint.requests.clear)
            self._loading.enter_context(checkpoint.loading(quiet))


def warn_of_dequantized(weights: Weights) -> None:
    if names := weights.dequantized:
        logger.warning(
            "%d quantized matrices, such as %s, have no kernel here and are held in %s",
            len(names), names[0], weights.dtype,
        )  # fmt: skip


@contextmanager
def explain_out_of_memory(device: torch.device) -> Iterator[None]:
    """Turns torch's out-of-memory error into a `StartupError` that names the flags to lower."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        cause = str(error).split(". If ")[0]  # The rest is torch's advice about its allocator.
        raise StartupError(
            f"{device} ran out of memory; free some, or lower --max-num-batched-tokens, "
            f"--max-num-seqs or --gpu-memory-utilization ({cause})"
        ) from None
