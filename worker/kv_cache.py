"""KV memory: a pool of blocks for each layer. Layers with the same window share block ids."""

import math

import torch

from headrace.kernels.state import LayerCache
from headrace.model_config import ModelConfig
from headrace.protocol import BLOCK_SIZE, CacheGroup


class KvCache:
    def __init__(
        self, model: ModelConfig, blocks: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        windows = list(dict.fromkeys(model.windows))
        self.groups = [CacheGroup(window, blocks) for window in windows]
        self.layer_groups = [windows.index(window) for window in model.windows]
        block = (model.kv_heads, BLOCK_SIZE, model.head_dim)
        self.block_bytes = len(model.windows) * 2 * math.prod(block) * dtype.itemsize
        # Left unwritten: a CPU then gives it pages only as they are used.
        shape = len(model.windows), 2, blocks + 1, *block
        self.pools = torch.empty(shape, device=device, dtype=dtype)
        self.layers = [LayerCache(keys, values) for keys, values in self.pools]
