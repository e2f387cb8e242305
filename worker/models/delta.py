"""Defines Gated DeltaNet, the linear attention that Qwen3.5 has in most of its layers.

Such a layer keeps no KV cache. Each row has a conv state and a recurrent state of fixed size,
which the `delta_net` op advances in place. Tensor parallelism splits the layer by heads.
"""

import torch
from torch import Tensor

from headrace.checkpoint.families.projections import delta_net_shapes
from headrace.checkpoint.model_config import ModelConfig
from headrace.kernels.state import DeltaNetWeights, Norm
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.models.layers import LayerBuilder, ResidualStream
from headrace.worker.models.model import ForwardContext


class GatedDeltaNet:
    """The sublayer that takes the place of `SelfAttention`. It computes:

    q, k, v, z, b, a = in_proj(norm(h))
    q, k, v = silu(causal_conv(q, k, v))
    x = out_proj(head_norm(gated_delta_rule(q, k, v, b, a)) * silu(z))

    The gate b sets how strongly a token writes to the recurrent state, and a how fast that decays.
    """

    def __init__(self, builder: LayerBuilder, index: int) -> None:
        weights, config, span = builder.weights, builder.config.delta, builder.shard.span
        assert config is not None
        prefix = f"model.layers.{index}.linear_attn"
        shapes = delta_net_shapes(builder.config)
        self._layer_index = index
        self._all_reduce = builder.all_reduce

        heads = config.value_heads
        key_size, value_size = config.key_heads * config.key_dim, heads * config.value_dim
        local_heads = span(heads)
        local_keys = span(config.key_heads, config.key_dim)
        local_values = span(heads, config.value_dim)
        # The checkpoint has q, k and v in one matrix, and this rank takes its heads of each.
        q, k, v = torch.arange(config.channels).split([key_size, key_size, value_size])
        local_channels = torch.cat([q[local_keys], k[local_keys], v[local_values]])

        qkv, z, b, a = (
            WeightSlice(f"{prefix}.{name}", shapes[name], channels)
            for name, channels in _input_channels(
                builder.config, local_channels, local_values, local_heads
            )
        )
        self._qkvz_size = qkv.out_features + z.out_features
        # Quantized checkpoints keep b and a in 16 bits, so those cannot share the others' matmul.
        self._gates_proj = None
        if weights.has_low_bits:
            self._gates_proj = weights.adaptable(weights.unquantized_linear(b, a), b, a)
        self._in_proj = weights.linear(qkv, z) if self._gates_proj else weights.linear(qkv, z, b, a)
        self._out_proj = weights.linear(
            WeightSlice(f"{prefix}.out_proj", shapes["out_proj"], in_channels=local_values)
        )
        self._norm = builder.norm(index, "input_layernorm")

        conv_weight = weights.float32(
            f"{prefix}.conv1d.weight",
            (config.channels, 1, config.conv_size),
            lambda stored: stored[local_channels, 0].T,
        )
        decay_rates = weights.float32(
            f"{prefix}.A_log", (heads,), lambda stored: -stored[local_heads].exp()
        )
        dt_bias = weights.float32(f"{prefix}.dt_bias", (heads,), lambda stored: stored[local_heads])
        head_norm = Norm(
            weights.float32(f"{prefix}.norm.weight", (config.value_dim,)), self._norm.eps
        )
        self._weights = DeltaNetWeights(conv_weight, decay_rates, dt_bias, head_norm)

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        ops, state = ctx.ops, ctx.states.layers[self._layer_index]
        assert ctx.delta_net is not None
        if self._gates_proj:
            x, gates, stream.residual = ops.norm_linear_pair(
                stream.x,
                stream.residual,
                self._norm,
                self._in_proj,
                self._gates_proj,
                ctx.apply_lora,
            )
        else:
            x, stream.residual = ops.norm_linear(
                stream.x, stream.residual, self._norm, self._in_proj, ctx.apply_lora
            )
            gates = x[:, self._qkvz_size :]
        x = ctx.delta_net(x[:, : self._qkvz_size], gates, self._weights, state)
        stream.x = self._all_reduce(ops.linear(x, self._out_proj, ctx.apply_lora))


def _input_channels(
    model: ModelConfig, qkv: Tensor, values: slice, heads: slice
) -> list[tuple[str, slice | Tensor]]:
    """Returns the stored matrix and its channels, for a rank's part of qkv, z, b and a."""
    if not model.layout.fused_by_key_head:
        return [
            ("in_proj_qkv", qkv),
            ("in_proj_z", values),
            ("in_proj_b", heads),
            ("in_proj_a", heads),
        ]
    config = model.delta
    assert config is not None
    key_heads, per_key = config.key_heads, config.value_heads // config.key_heads

    def split(*sizes: int) -> list[Tensor]:
        """Returns each part's channels, in a matrix that has these parts for each key head."""
        by_head = torch.arange(key_heads * sum(sizes)).view(key_heads, -1)
        return [part.flatten() for part in by_head.split(sizes, 1)]

    *parts, z = split(*[config.key_dim] * 2, *[per_key * config.value_dim] * 2)
    qkvz = [("in_proj_qkvz", torch.cat(parts)[qkv]), ("in_proj_qkvz", z[values])]
    return [*qkvz, *(("in_proj_ba", part[heads]) for part in split(per_key, per_key))]
