"""Gives a model its checkpoint's own draft head where no flag asks for one, if it costs little.

`build.py` calls `load_default_head`, and `estimate.py` puts the same question to `HeadCost`. Such a
head must never stop a server from starting, or lower its context.
"""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from headrace.checkpoint.heads.mtp import describe_default_head
from headrace.checkpoint.model_config import ModelConfig
from headrace.config.flags import flag_name
from headrace.config.server_config import ServerConfig
from headrace.config.sizes import format_size
from headrace.errors import StartupError
from headrace.ipc.check_messages import Question
from headrace.worker.drafting.heads.head import DraftHead
from headrace.worker.models.model import Model
from headrace.worker.startup import memory
from headrace.worker.startup.footprint import Footprint
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.host_cache import CHUNK_BYTES
from headrace.worker.state.paging import Paging, Sizes
from headrace.worker.vision.tower import Tower

_LEAST_KEPT = 0.8  # The fraction of the cache's tokens, and of its states, that must remain.

logger = logging.getLogger(__name__)


class HeadCost:
    """What a checkpoint's own `head` would take of a GPU that has `gpu_bytes` in all."""

    def __init__(
        self, config: ServerConfig, model: ModelConfig, head: ModelConfig, gpu_bytes: int
    ) -> None:
        self._config = config
        self._footprint = footprint = Footprint(Question(config, model, gpu_bytes))
        self.nbytes = footprint.mtp_head(head) + footprint.draft_buffers(gpu_bytes)
        """All that the head takes outside the KV cache."""
        self._plain_sizes = plain = footprint.cache_sizes()
        blocks = [sum(plain.blocks + footprint.cache_sizes(head).blocks)]
        self.sizes = replace(plain, blocks=blocks)
        """The cache's sizes with the head's layer."""

    def check(self, left: int) -> None:
        """Raises `StartupError` with any reason to go without the head.

        `left` is what the model's weights and tower leave of the worker's share of the GPU.
        """
        config, footprint = self._config, self._footprint
        if config.may_sleep:
            raise StartupError("a server that can sleep shares its GPU, and drafts take memory")
        # Copies to the host pass through a chunk of memory, and moves through a page.
        left -= (
            footprint.working_upper_bound() + footprint.adapters() + CHUNK_BYTES + self.sizes.state
        )
        cost = f"its {format_size(self.nbytes)} and its layer of KV"
        before = self._paging(left, self._plain_sizes)
        after = self._paging(left - self.nbytes, self.sizes)
        if not (before and after):
            raise StartupError(f"{cost} would leave too little memory for the KV cache")
        limit = footprint.capacity.max_model_len
        if after.longest_context(limit) < before.longest_context(limit):
            raise StartupError(f"{cost} would lower the context")
        pairs = (after.tokens, before.tokens), (after.snapshots, before.snapshots)
        if any(kept < _LEAST_KEPT * whole for kept, whole in pairs):
            raise StartupError(f"{cost} would take over a fifth of the cache")

    def _paging(self, left: int, sizes: Sizes) -> Paging | None:
        """Returns the pages that the flags ask for, or None if they need more than `left` bytes."""
        config, footprint = self._config, self._footprint
        available = config.kv_cache_memory_bytes or left
        if not 0 < available <= left:
            return None
        try:
            return memory.choose_paging(
                config, footprint.device, footprint.capacity, available, sizes
            )
        except StartupError:
            return None


def load_default_head(
    config: ServerConfig,
    model: ModelConfig,
    target: Model,
    capacity: Capacity,
    load_head: Callable[[ModelConfig, Model, ModelConfig], DraftHead],
) -> DraftHead | None:
    """Returns the head, if any. `target` must not be loading yet, as that takes memory too."""
    head = describe_default_head(config, model)
    if head is None or (room := _measure_gpu(config, target)) is None:
        refuse_fixed_drafts(config)
        return None
    left, total = room
    if model.vision:
        tower = Tower(model, capacity, target.device, threads=1)
        left -= tower.held_bytes + tower.working_bytes
    try:
        HeadCost(config, model, head, total).check(left)
        loaded = load_head(head, target, model)
    except StartupError as reason:
        refuse_fixed_drafts(config, reason)
        logger.info("the checkpoint's MTP head is %s", describe_refusal(reason))
    else:
        logger.info("drafting with the checkpoint's MTP head; --speculative none turns it off")
        return loaded
    gc.collect()  # The loaders of a refused head would keep its tensors from the KV cache.
    torch.cuda.empty_cache()
    return None


def describe_refusal(reason: StartupError) -> str:
    return f"not used, as {reason}; --speculative mtp asks for it anyway"


def refuse_fixed_drafts(config: ServerConfig, reason: StartupError | None = None) -> None:
    """Raises if `--num-speculative-tokens` has counted on a default head that is not used."""
    if config.speculative is None and config.num_speculative_tokens:
        why = "only a GPU uses a checkpoint's MTP head by default"
        if reason:
            why = f"the checkpoint's MTP head is {describe_refusal(reason)}"
        raise StartupError(f"{flag_name('num_speculative_tokens')} needs --speculative: {why}")


def _measure_gpu(config: ServerConfig, target: Model) -> tuple[int, int] | None:
    """Returns the bytes that this worker may still allocate, and the GPU's, or None on a CPU."""
    if target.device.type != "cuda":
        return None
    total = torch.cuda.get_device_properties(target.device).total_memory
    return memory.available_bytes(config, target), total
