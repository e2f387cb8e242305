"""Assembles Llama's layers, which serve every family that norms only its sublayers' inputs."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor

from headrace.worker.models.attention import SelfAttention
from headrace.worker.models.delta import GatedDeltaNet
from headrace.worker.models.latent import LatentAttention
from headrace.worker.models.layers import LayerBuilder, Mlp, ResidualStream
from headrace.worker.models.mamba import Mamba2
from headrace.worker.models.model import ForwardContext
from headrace.worker.models.moe import LatentSparseMlp, SparseMlp

Sublayer = Callable[[ForwardContext, ResidualStream], None]

MIXERS: dict[str, Callable[[LayerBuilder, int], Sublayer]] = {
    "attention": SelfAttention,
    "delta_net": GatedDeltaNet,
    "latent_attention": LatentAttention,
    "mamba": Mamba2,
}
"""The sublayers that mix a sequence's tokens, by `LayerConfig.mixer`."""


@runtime_checkable
class CachingMixer(Protocol):
    """What the mixer of a layer with a `LayerConfig.attention` can do."""

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None: ...

    def store_kv(self, ctx: ForwardContext, stream: ResidualStream) -> Tensor:
        """Stores every token's KV without attending, and returns the hidden state."""

    def keep_last_tokens(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        """Stores every token's KV, and trims `stream` to each slot's last token."""


class LlamaLayers:
    """All the layers of a model, run in order. Each has one or both of these sublayers:

    h += mixer(norm(h))  # one of `MIXERS`
    h += mlp(norm(h))    # `Mlp`, `SparseMlp` or `LatentSparseMlp`
    """

    def __init__(self, builder: LayerBuilder) -> None:
        self._layers: list[list[Sublayer]] = []
        for index, layer in enumerate(builder.config.layers):
            sublayers = [MIXERS[layer.mixer](builder, index)] if layer.mixer else []
            if layer.sparse or layer.intermediate_size:
                sublayers.append(build_mlp(builder, index))
            self._layers.append(sublayers)

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        for index, sublayers in enumerate(self._layers):
            if index:
                stream.tap(ctx, index)
            if ctx.last_tokens and sublayers is self._layers[-1]:
                assert isinstance(sublayers[0], CachingMixer)
                sublayers[0].keep_last_tokens(ctx, stream)
                ctx = ctx.last_tokens.ctx
            for sublayer in sublayers:
                sublayer(ctx, stream)
            if index < len(ctx.deepstack):
                assert stream.residual is not None
                stream.residual = ctx.ops.add(ctx.deepstack[index], stream.residual)


def build_mlp(builder: LayerBuilder, index: int) -> Sublayer:
    """Returns the second sublayer of a layer that has one."""
    experts = builder.config.experts
    if not (experts and builder.config.layers[index].sparse):
        return Mlp(builder, index)
    return (LatentSparseMlp if experts.latent_size else SparseMlp)(builder, index)
