"""Loads a model's vision tower, runs it on a step's pictures, and keeps the outputs.

Start-up only sets memory aside for the tower. Importing transformers takes seconds, so the tower
loads on another thread while the server already answers text. It runs eagerly, and whole on every
rank. The scheduler decides which outputs are kept, so all ranks keep the same ones.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from headrace.checkpoint.model_config import ModelConfig
from headrace.checkpoint.sharding import Shard
from headrace.checkpoint.tensor_names import tower_name
from headrace.ipc.payloads import Pixels
from headrace.ipc.worker_messages import Step, TowerLimits
from headrace.kernels import reference
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from headrace.worker.state.capacity import Capacity
from headrace.worker.vision.resizing import resize

logger = logging.getLogger(__name__)

# The outputs get at least this much memory, so that recent pictures need not be encoded again.
_MIN_CACHE_BYTES = 256 << 20
# For each parameter, a tower takes about this many times as long as a language model: it has more
# attention, and its ops are not fused.
_SLOWNESS = 3
_CODES_PER_ELEMENT = {"I32": 8, "U8": 2}  # A quantized tensor packs at most this many.
# Building a network patches torch's initializers, for the whole process.
_LOADING = threading.Lock()


class TowerSizes(NamedTuple):
    limits: TowerLimits
    working_bytes: int
    """The most memory that the tower takes while it encodes a picture."""
    held_bytes: int
    """The most that its weights and its outputs take."""


def tower_sizes(
    model: ModelConfig, capacity: Capacity, parameters: int, dtype: torch.dtype
) -> TowerSizes:
    """Sizes the tower of `model`, which has this many parameters and runs in `dtype`."""
    vision = model.vision
    assert vision is not None
    largest = min(vision.max_tokens, capacity.max_model_len)
    token_values = (1 + vision.deepstack) * model.hidden_size
    token_bytes = token_values * getattr(torch, capacity.dtype).itemsize
    # A span is at most twice its image tokens, if each row of one token ends in another token.
    cache_tokens = max(2 * largest, _MIN_CACHE_BYTES // token_bytes)
    text_parameters = 12 * len(model.layers) * model.hidden_size**2  # Roughly.
    token_cost = _SLOWNESS * parameters * vision.patches_per_token / text_parameters
    working_values = largest * vision.patches_per_token * vision.values_per_patch
    return TowerSizes(
        TowerLimits(cache_tokens, token_cost, vision.two_way is not None),
        working_values * dtype.itemsize,
        parameters * dtype.itemsize + cache_tokens * token_bytes,
    )


class Tower:
    """One rank's vision tower, and the cache of its outputs."""

    def __init__(
        self, model: ModelConfig, capacity: Capacity, device: torch.device, threads: int
    ) -> None:
        """`model` is the whole model, not a rank's shard. On a CPU the tower uses `threads`."""
        assert model.vision is not None
        self._model, self._vision = model, model.vision
        self._device, self._threads = device, threads
        self._output_dtype: torch.dtype = getattr(torch, capacity.dtype)
        # torch's 16-bit matmuls are slow on most CPUs.
        self._dtype = self._output_dtype if device.type == "cuda" else torch.float32
        self.checkpoint = Checkpoint(model, tower_name)
        self._network: nn.Module | None = None
        self._scale = torch.tensor(self._vision.pixel_scale, device=device)
        self._shift = torch.tensor(self._vision.pixel_shift, device=device)
        self.outputs: dict[bytes, Tensor] = {}
        """By digest, [1 + deepstack, image tokens, hidden_size]."""

        parameters = sum(
            math.prod(header.shape) * _CODES_PER_ELEMENT.get(header.dtype, 1)
            for header in self.checkpoint.headers.values()
        )
        sizes = tower_sizes(model, capacity, parameters, self._dtype)
        self.limits, self.working_bytes, self.held_bytes = sizes

    @torch.inference_mode()
    def load(self) -> nn.Module:
        """Loads the tower once. Any thread may call this, and waits if another is doing so."""
        with _LOADING:
            if self._network is None:
                started = time.monotonic()
                from headrace.worker.vision.networks import build_network

                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)  # Each thread has its own current device.
                    torch.backends.cudnn.allow_tf32 = False  # float32 is not to be rounded.
                network = build_network(self._vision.config_json)
                self._load_weights(network)
                if self._device.type == "cuda":  # The first call loads the GPU's kernels.
                    side = self._vision.token_size * math.isqrt(min(self._vision.max_tokens, 256))
                    black = memoryview(bytes(3 * (side - 1) ** 2))
                    self._run(network, Pixels(side, side, black, (side - 1, side - 1)))
                    torch.cuda.synchronize(self._device)  # This thread has a stream of its own.
                self._network = network
                logger.info("the vision tower is ready after %.1f s", time.monotonic() - started)
            return self._network

    def encode(self, step: Step) -> None:
        """Drops the outputs that the step evicts, and launches the tower on its pictures."""
        for digest in step.evicted_pictures:
            del self.outputs[digest]
        for span in step.pictures:
            assert isinstance(span.data, Pixels)
            with self._using_threads():
                self.outputs[span.digest] = self._run(self.load(), span.data)

    def _run(self, network: nn.Module, pixels: Pixels) -> Tensor:
        size, pinned = (pixels.height, pixels.width), self._device.type == "cuda"
        on_host = torch.empty(*pixels.data_size or size, 3, dtype=torch.uint8, pin_memory=pinned)
        on_host.numpy().data.cast("B")[:] = pixels.data
        on_device = resize(on_host.to(self._device, non_blocking=True), *size)
        picture = torch.addcmul(self._shift, on_device, self._scale).to(self._dtype)
        return torch.stack(network(picture)).to(self._output_dtype)

    def _load_weights(self, network: nn.Module) -> None:
        """Gives the network the checkpoint's weights. Quantized matrices are dequantized."""
        checkpoint, device = self.checkpoint, self._device
        weights = Weights(Shard(self._model), reference, device, self._dtype, checkpoint=checkpoint)
        state: dict[str, Tensor | None] = {}
        for key, module in network.named_modules():
            if isinstance(module, nn.Linear):
                shape = module.out_features, module.in_features
                matrix = WeightSlice(tower_name(key) or key, shape)
                linear = weights.unquantized_linear(matrix, biased=module.bias is not None)
                state |= {f"{key}.weight": linear.weight, f"{key}.bias": linear.bias}
        blanks = network.state_dict()
        for key in sorted(blanks.keys() - state.keys()):
            state[key] = tensor = torch.empty(blanks[key].shape, dtype=self._dtype, device=device)
            checkpoint.request(tower_name(key) or key, tuple(tensor.shape), tensor.copy_)
        checkpoint.check()
        with checkpoint.loading(quiet=True):
            network.load_state_dict({key: state[key] for key in blanks}, assign=True)
        network.to(device)  # This moves the buffers that are computed, such as RoPE's frequencies.

    @contextmanager
    def _using_threads(self) -> Iterator[None]:
        """Lends torch the CPU's threads, which otherwise belong to the numba kernels."""
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads if self._device.type == "cpu" else before)
        try:
            yield
        finally:
            torch.set_num_threads(before)
