"""Defines what every sublayer is built from, and the simplest sublayer, the MLP.

A sublayer's constructor allocates its weights, and `__call__` is its forward pass. That pass first
adds `stream.x` to `stream.residual`, which gives the hidden state `h` of the equations. It ends
with the sublayer's output in `stream.x`, already summed over the tensor-parallel ranks.
"""

import math
from copy import copy
from dataclasses import dataclass, replace

from torch import Tensor

from headrace.checkpoint.families.layout import MlpNames
from headrace.checkpoint.families.projections import mlp_module, mlp_shapes
from headrace.checkpoint.sharding import Shard
from headrace.kernels.state import Norm
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from headrace.worker.models.model import ForwardContext
from headrace.worker.ranks import Ranks


@dataclass
class ResidualStream:
    """The hidden state between sublayers, as two terms whose sum is fused into the next norm.

    Sublayers replace the fields in place instead of returning tensors. That way no caller keeps an
    old activation alive, which would raise peak memory and leave less for the KV cache.
    """

    x: Tensor
    """The last sublayer's output."""
    residual: Tensor | None = None
    """The hidden state that `x` is still to be added to, or None if `x` is the whole of it."""
    scale: Tensor | None = None
    """If this [1] is set, the hidden state is the sum times it; see `LayerBuilder.stream_norm`."""

    def tap(self, ctx: ForwardContext, layer: int) -> None:
        """Copies the hidden state as the input of `layer`, if a draft head reads that."""
        for index, out in ctx.taps:
            if index == layer:
                ctx.ops.copy_sum(self.x, self.residual, out, self.scale)


class LayerBuilder:
    """Creates a layer's weights for this rank, and sums partial results across the ranks."""

    def __init__(self, weights: Weights, ranks: Ranks | None) -> None:
        self.weights = weights
        self.shard = weights.shard
        self.config = weights.config
        """The settings of the whole model."""
        self.local_config = weights.shard.local
        """The same settings with this rank's head counts."""
        self.ranks = ranks

    def norm(self, index: int, name: str | None) -> Norm:
        """Allocates the RMSNorm `name` of layer `index`, over the hidden size.

        The name is None for a norm that the family lacks, as OLMo lacks its sublayers' input norms.
        """
        if name is None:
            return Norm.identity(self.config.hidden_size, self.weights.dtype, self.weights.device)
        return self.stream_norm(f"model.layers.{index}.{name}")

    def stream_norm(self, module: str, scale: float = 1) -> Norm:
        """Allocates an RMSNorm of the residual stream, whose result is multiplied by `scale`.

        The stream holds the hidden state divided by `residual_scale`, so that no sublayer's output
        needs scaling. To a norm, that matters only in its epsilon.
        """
        norm = self.weights.norm(module, self.config.hidden_size, scale)
        return replace(norm, eps=norm.eps / self.config.residual_scale**2)

    def unsplit(self) -> "LayerBuilder":
        """Returns a builder whose slices are whole matrices."""
        builder = copy(self)
        builder.shard = Shard(self.config)
        return builder

    def mlp_span(self, size: int) -> slice:
        """Returns this rank's slice of an intermediate size, which cuts no quantized group short.

        The ranks' slices may therefore differ in length by one unit.
        """
        unit = math.gcd(size, self.weights.split_unit)
        if size // unit < self.shard.ranks:
            unit = 1
        return self.shard.span(size // unit, unit)

    def mlp_slices(self, prefix: str, width: int, size: int, names: MlpNames) -> list[WeightSlice]:
        """Returns this rank's slices of any gate, the up and the down projection of MLP `prefix`.

        `width` is the size of its input and its output, and `size` is its intermediate size.
        """
        shapes, local = mlp_shapes(width, size, names), self.mlp_span(size)
        first_up = size if names.up == names.gate else 0
        local_up = slice(first_up + local.start, first_up + local.stop)
        gates = [names.gate] if names.gate else []
        return [
            *(WeightSlice(f"{prefix}.{gate}", shapes[gate], local) for gate in gates),
            WeightSlice(f"{prefix}.{names.up}", shapes[names.up], local_up),
            WeightSlice(f"{prefix}.{names.down}", shapes[names.down], in_channels=local),
        ]

    def average(self, x: Tensor) -> Tensor:
        """Returns the mean of every rank's `x`."""
        return self.all_reduce(x) / self.shard.ranks

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of every rank's `x`."""
        return x if self.ranks is None else self.ranks.all_reduce(x, self.weights.dtype)


class Mlp:
    """An MLP, split across ranks along its intermediate size.

    gate, up = gate_up_proj(norm(h))  # With "relu2" there is no gate, so gate = up.
    x = down_proj(activation(gate) * up)
    """

    def __init__(self, builder: LayerBuilder, index: int, norm: Norm | None = None) -> None:
        """A shared expert passes the `norm` that it has in common with the routed experts."""
        weights, config, layer = builder.weights, builder.config, builder.config.layers[index]
        prefix = f"model.layers.{index}.{mlp_module(config, layer)}"
        *gate_up, down = builder.mlp_slices(
            prefix, config.hidden_size, layer.intermediate_size, config.layout.mlp_names
        )
        self._norm = norm or builder.norm(index, config.layout.mlp_norm)
        self._activation = config.activation
        self._all_reduce = builder.all_reduce
        biased, fused = config.mlp_bias, config.activation == "silu"
        self._gate_up_proj = weights.linear(*gate_up, biased=biased, gated=fused)
        self.down_proj = weights.linear(down, biased=biased)

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        stream.x = self._all_reduce(self.local_output(ctx, stream))

    def local_output(self, ctx: ForwardContext, stream: ResidualStream) -> Tensor:
        """Runs the MLP, and returns this rank's share of its output."""
        self.gate_up(ctx, stream)
        return ctx.ops.linear(stream.x, self.down_proj, ctx.apply_lora)

    def gate_up(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        """Runs the MLP as far as the input of `down_proj`, and leaves that in `stream.x`."""
        ops = ctx.ops
        if self._activation == "silu":  # Only SiLU is fused into the matmul.
            stream.x, stream.residual = ops.norm_gated_linear(
                stream.x, stream.residual, self._norm, self._gate_up_proj, ctx.apply_lora
            )
        else:
            stream.x, stream.residual = ops.norm_linear(
                stream.x, stream.residual, self._norm, self._gate_up_proj, ctx.apply_lora
            )
            gate, up = [stream.x] * 2 if self._activation == "relu2" else stream.x.chunk(2, 1)
            stream.x = ops.gate(gate, up, self._activation, self._norm.dtype)
