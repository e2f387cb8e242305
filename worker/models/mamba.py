"""Defines Mamba-2, the state-space mixer in most layers of Nemotron 3 and Granite 4.

Like a Gated DeltaNet, it keeps a conv state and a recurrent state for each row, and no KV cache.
Tensor parallelism splits it by heads. With more ranks than groups, several ranks share a group:
each computes the group's B and C, and they exchange what its norm needs.
"""

from functools import reduce

import torch
from torch import Tensor

from headrace.checkpoint.families.projections import mamba_shapes
from headrace.kernels.state import MambaWeights, Norm
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.models.layers import LayerBuilder, ResidualStream
from headrace.worker.models.model import ForwardContext


class Mamba2:
    """The sublayer that takes the place of `SelfAttention`. It computes:

    z, x, B, C, dt = in_proj(norm(h))
    x, B, C = silu(causal_conv(x, B, C))
    x = out_proj(group_norm(selective_scan(x, B, C, dt) * silu(z)))

    A token writes x to the state at B and reads the state at C. Its time step dt sets how strongly
    it writes, and how far the state decays first.
    """

    def __init__(self, builder: LayerBuilder, index: int) -> None:
        weights, model, span = builder.weights, builder.config, builder.shard.span
        config, local = model.delta, builder.local_config.delta
        assert config is not None and local is not None
        prefix = f"model.layers.{index}.{model.layout.mamba}"
        shapes = mamba_shapes(model)
        self._layer_index, self._groups = index, local.key_heads
        self._ranks, self._all_reduce = builder.ranks, builder.all_reduce
        self._ranks_per_group = max(builder.shard.ranks // config.key_heads, 1)

        heads = config.value_heads
        key_size, value_size = config.key_heads * config.key_dim, heads * config.value_dim
        local_heads = span(heads)
        local_keys = span(config.key_heads, config.key_dim)
        local_values = span(heads, config.value_dim)
        # The op takes the convolution's channels as a DeltaNet's q, k and v, which are C, B and x.
        x, b, c = torch.arange(config.channels).split([value_size, key_size, key_size])
        channels = torch.cat([c[local_keys], b[local_keys], x[local_values]])
        z, xbc, dt = torch.arange(shapes["in_proj"][0]).split([value_size, config.channels, heads])
        outputs = xbc[channels], z[local_values], dt[local_heads]
        self._output_sizes = [len(each) for each in outputs]

        in_proj = WeightSlice(f"{prefix}.in_proj", shapes["in_proj"], torch.cat(outputs))
        out_proj = WeightSlice(f"{prefix}.out_proj", shapes["out_proj"], in_channels=local_values)
        self._norm = builder.norm(index, model.layout.mixer_norm)
        self._in_proj, self._out_proj = weights.linear(in_proj), weights.linear(out_proj)

        def vector(name: str, size: int, own: slice | Tensor) -> Tensor:
            return weights.float32(f"{prefix}.{name}", (size,), lambda stored: stored[own])

        self._weights = MambaWeights(
            conv_weight=weights.float32(
                f"{prefix}.conv1d.weight",
                (config.channels, 1, config.conv_size),
                lambda stored: stored[channels, 0].T,
            ),
            conv_bias=vector("conv1d.bias", config.channels, channels),
            decay_rates=weights.float32(
                f"{prefix}.A_log", (heads,), lambda stored: -stored[local_heads].exp()
            ),
            dt_bias=vector("dt_bias", heads, local_heads),
            skip=vector("D", heads, local_heads),
        )
        norm_weight = vector("norm.weight", value_size, local_values)
        self._group_norm = Norm(norm_weight, model.norm_eps, weights.dtype)

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        assert ctx.delta_net is not None
        x, stream.residual = ctx.ops.norm_linear(
            stream.x, stream.residual, self._norm, self._in_proj, ctx.apply_lora
        )
        x, z, dt = x.split(self._output_sizes, 1)
        x = ctx.delta_net(x, dt, self._weights, ctx.states.layers[self._layer_index])
        if self._ranks_per_group == 1:
            x = ctx.ops.gated_norm(x, z, self._group_norm, self._groups)
        else:
            x = self._norm_across_ranks(ctx, x, z)
        stream.x = self._all_reduce(ctx.ops.linear(x, self._out_proj, ctx.apply_lora))

    def _norm_across_ranks(self, ctx: ForwardContext, x: Tensor, z: Tensor) -> Tensor:
        """Norms this rank's part of a group alone, and then rescales it to the group's variance."""
        assert self._ranks is not None
        own = x.new_empty(len(x), 1, dtype=torch.float32)
        x = ctx.ops.gated_norm(x, z, self._group_norm, 1, own)
        by_group = self._ranks.all_gather(own).split(self._ranks_per_group)
        # A `sum` could add in another order at another batch size.
        total = reduce(Tensor.add, by_group[self._ranks.rank // self._ranks_per_group].unbind())
        return x.mul_((own * self._ranks_per_group / total).sqrt())
