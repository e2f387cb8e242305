"""Turns pooled vectors into a pooling model's results: its head, and then its activation.

The head is small, so it runs in float32 in plain torch, outside the graphs and whole on every rank.
What differs between requests is done on the host.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from headrace.checkpoint.pooling.config import Dense, PoolingConfig
from headrace.checkpoint.sharding import Shard
from headrace.ipc.payloads import Pooling
from headrace.kernels import reference
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from headrace.worker.pooling.encoder import layer_norm

_Stage = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, _Stage] = {"gelu": functional.gelu, "relu": torch.relu, "tanh": torch.tanh}
# A checkpoint may have been saved with one of these heads, and be served for another task.
_HEADS = {"classifier", "head", "lm_head", "pooler", "score"}


class Head:
    """The layers that follow the pooling."""

    def __init__(self, weights: Weights, pooling: PoolingConfig) -> None:
        """Allocates the layers. Those that are in the model's own checkpoint load with it."""
        self.checkpoints: list[Checkpoint] = []
        """The files of the other layers, which start-up has to check and load too."""
        self._stages: list[_Stage] = []
        model, device = weights.config, weights.device
        own = Weights(Shard(model), reference, device, torch.float32, checkpoint=weights.checkpoint)
        used = {dense.module.partition(".")[0] for dense in pooling.head}
        for module in _HEADS - used - ({"lm_head"} if pooling.from_tokens else set()):
            own.checkpoint.ignore(module)
        if pooling.from_tokens:
            self._add_token_logits(own, pooling)
        elif model.logit_scale != 1:  # A decoder's final norm applies it for the LM head.
            self._stages.append(lambda x: x / model.logit_scale)
        size = model.hidden_size
        for dense in pooling.head:
            source = own
            if dense.folder:
                part = replace(
                    model, folder=str(Path(model.folder, dense.folder)), quantization=None
                )
                source = Weights(Shard(part), reference, device, torch.float32)
                self.checkpoints.append(source.checkpoint)
            self._add_dense(source, dense, size)
            size = dense.out_features
        if (pooling.logit_mean, pooling.logit_sigma) != (0, 1):
            self._stages.append(lambda x: (x - pooling.logit_mean) / pooling.logit_sigma)

    def __call__(self, x: Tensor) -> Tensor:
        for stage in self._stages:
            x = stage(x)
        return x

    def _add_dense(self, weights: Weights, dense: Dense, in_features: int) -> None:
        part = WeightSlice(dense.module, (dense.out_features, in_features))
        linear = weights.unquantized_linear(part, biased=dense.biased)
        self._stages.append(lambda x: functional.linear(x, linear.weight, linear.bias))
        if dense.activation != "identity":
            self._stages.append(_ACTIVATIONS[dense.activation])
        if dense.norm:
            biased = weights.config.encoder is None or weights.config.encoder.norm_bias
            norm = layer_norm(weights, dense.norm, dense.out_features, biased)
            self._stages.append(lambda x: reference.add_layer_norm(x, None, norm)[0])

    def _add_token_logits(self, weights: Weights, pooling: PoolingConfig) -> None:
        """Loads only the LM head's channels for `from_tokens`."""
        model = weights.config
        is_tied = model.tied_embeddings and not weights.has_matrix("lm_head")
        module = "model.embed_tokens" if is_tied else "lm_head"
        shape = model.vocab_size, model.hidden_size
        parts = (WeightSlice(module, shape, slice(id_, id_ + 1)) for id_ in pooling.from_tokens)
        linear = weights.unquantized_linear(*parts)
        self._stages.append(lambda x: functional.linear(x, linear.weight))
        if cap := model.logit_cap:
            self._stages.append(lambda x: cap * torch.tanh(x / cap))
        if pooling.size < len(pooling.from_tokens):
            self._stages.append(lambda x: x[:, 1:] - x[:, :1])


def finish(vector: np.ndarray, model: PoolingConfig, request: Pooling) -> bytes:
    """Cuts the head's result for one text to the request's size, and applies any activation."""
    if model.task == "embed":
        vector = vector[: request.dimensions or model.dimensions]
    wanted = model.use_activation if request.use_activation is None else request.use_activation
    if wanted and model.activation != "identity":
        vector = vector.astype(np.float64)
        if model.activation == "normalize":
            vector /= max(np.sqrt(np.square(vector).sum()), 1e-12)
        elif model.activation == "sigmoid":
            vector = np.exp(-np.logaddexp(0, -vector))
        else:
            vector = np.exp(vector - np.logaddexp.reduce(vector))
    return vector.astype("<f4", copy=False).tobytes()
