"""Estimates the parts of a worker's memory without its weights.

`estimate.py`, `needs.py` and `default_head.py` use it. The caches are sized by the worker's own
code, on torch's meta device. The weights are counted from the configuration, and a step's working
memory, which a real start measures, comes from a formula.
"""

from pathlib import Path

import torch
from msgspec.structs import replace

from headrace.checkpoint.adapter_files import DEFAULT_MAX_LORAS, DEFAULT_RUNTIME_RANK
from headrace.checkpoint.families.projections import expert_shapes, projections
from headrace.checkpoint.model_config import ModelConfig, read_settings
from headrace.checkpoint.sharding import Shard
from headrace.ipc.check_messages import Question
from headrace.worker.pooling import sizes as pooling_sizes
from headrace.worker.startup.cpus import usable_cpus
from headrace.worker.startup.memory import lm_head_copy_bytes
from headrace.worker.startup.weight_sizes import weight_bytes
from headrace.worker.state.cache_memory import Part, measure
from headrace.worker.state.capacity import choose_capacity, choose_device, has_fp8_kernels
from headrace.worker.state.kv_cache import KvCache, StatePool
from headrace.worker.state.paging import Sizes
from headrace.worker.vision.tower import tower_sizes

_META = torch.device("meta")
# The formula for working memory leaves out cuBLAS's workspace, RoPE's table and small buffers.
_GPU_EXTRA_BYTES = 256 << 20


class Footprint:
    """The bytes of each part on one rank, on this machine's device or on the GPU to assume."""

    def __init__(self, question: Question) -> None:
        self._config, self._model = config, model = question.config, question.model
        if question.gpu_bytes is None:
            self.device = choose_device(config)
        else:  # Such a GPU is taken to have FP8, and torch cannot be asked about it.
            self.device = torch.device("cuda")
            config = replace(config, kv_cache_dtype="auto")
            if config.quantization == "fp8":
                config = replace(config, quantization=None)
        self.on_gpu = self.device.type == "cuda"
        threads = config.threads or max(usable_cpus() // config.workers_per_machine, 1)
        self.capacity = choose_capacity(config, model, self.device, threads)
        with_drafts = replace(config, speculative="mtp")
        self._draft_slots = choose_capacity(with_drafts, model, self.device).drafting_tokens
        self.dtype: torch.dtype = getattr(torch, self.capacity.dtype)
        has_fp8 = question.gpu_bytes is not None or has_fp8_kernels(self.device, self.dtype)
        self._keeps_fp8 = has_fp8 and self.dtype.itemsize == 2
        self._ranks = config.tensor_parallel_size

    def weights(self) -> int:
        """Counts the weights of a native model, without any tower."""
        config, model = self._config, self._model
        settings = read_settings(Path(model.folder), config.hf_overrides).get("quantization_config")
        total = weight_bytes(
            model, settings, self.dtype.itemsize, config.rounding, self.on_gpu, self._keeps_fp8
        )
        return total // self._ranks

    def working(self) -> int:
        """Counts the largest step's activations in an MLP, two copies of its logits, and rows."""
        model, capacity, ranks = self._model, self.capacity, self._ranks
        if model.pooling:
            return pooling_sizes.working_bytes(model, capacity, ranks, self.dtype.itemsize)
        experts, hidden = model.experts, model.hidden_size
        routed = experts.top_k * (3 * experts.size // ranks + hidden) if experts else 0
        mlp = max(3 * it.intermediate_size // ranks + it.sparse * routed for it in model.layers)
        values = capacity.largest_step * (mlp + 4 * hidden)
        words = 2 * capacity.slots * model.vocab_size + capacity.rows * capacity.max_model_len
        return values * self.dtype.itemsize + 4 * words

    def working_upper_bound(self) -> int:
        """Returns a generous bound on the working memory that a real start would measure."""
        # Freed tensors leave holes, which `warmup.profile_memory` allows a third more for.
        return self.working() * 4 // 3 + _GPU_EXTRA_BYTES * self.on_gpu

    def adapters(self) -> int:
        """Counts the device's room for adapters, as if no rank held only a part of them."""
        config, model = self._config, self._model
        if not (config.lora_modules or config.allow_runtime_lora_updating):
            return 0
        rank = config.max_lora_rank or DEFAULT_RUNTIME_RANK
        count = rank * sum(map(sum, projections(model).values()))
        if model.experts and config.max_expert_lora_rank:
            experts = model.experts.count * sum(layer.sparse for layer in model.layers)
            shapes = expert_shapes(model).values()
            count += config.max_expert_lora_rank * experts * sum(map(sum, shapes))
        return (config.max_loras or DEFAULT_MAX_LORAS) * count * self.dtype.itemsize

    def mtp_head(self, head: ModelConfig) -> int:
        """Counts a checkpoint's own draft head as unquantized, without the tables it borrows."""
        itemsize, hidden = self.dtype.itemsize, head.hidden_size
        layer = weight_bytes(replace(head, vocab_size=0), None, itemsize, None, self.on_gpu, False)
        return layer + 2 * hidden * hidden * itemsize  # The second term is the head's `fc`.

    def draft_buffers(self, gpu_bytes: int) -> int:
        """Counts a head's copy of the LM head, and the drafts' pending updates and logits."""
        model, slots = self._model, self._draft_slots
        copy = lm_head_copy_bytes(model, gpu_bytes) if self._keeps_fp8 else 0
        return copy + StatePool(model, _META, slots).draft_bytes + 8 * slots * model.vocab_size

    def tower(self) -> int:
        """Counts a vision tower at its peak."""
        if self._model.vision is None:
            return 0
        from headrace.worker.vision.networks import build_network  # This import takes seconds.

        with _META:
            network = build_network(self._model.vision.config_json)
        parameters = sum(each.numel() for each in network.parameters())
        dtype = self.dtype if self.on_gpu else torch.float32
        sizes = tower_sizes(self._model, self.capacity, parameters, dtype)
        return sizes.held_bytes + sizes.working_bytes

    def cache_sizes(self, draft: ModelConfig | None = None) -> Sizes:
        """Measures the model's blocks and recurrent state, or else all those of its `draft`."""
        local = draft or Shard(self._model, 0, self._ranks).local
        dtype = self.dtype if self._config.kv_cache_dtype == "auto" else torch.uint8
        pools = KvCache(local, _META, dtype).pools
        parts = [Part(index, pool, table=pool) for index, pool in enumerate(pools)]
        return measure(parts, [group.window for group in local.groups], StatePool(local, _META))
