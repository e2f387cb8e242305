"""Defines multi-head latent attention (MLA), as DeepSeek V2 introduced it."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.checkpoint.families.projections import latent_shapes
from headrace.checkpoint.model_config import LatentConfig
from headrace.kernels.state import LatentWeights, Linear, Norm
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.models.layers import LayerBuilder, ResidualStream
from headrace.worker.models.model import ForwardContext

_INNER_NORM_EPS = 1e-6  # Transformers does not give these two norms `rms_norm_eps`.


class LatentAttention:
    """Attention whose keys and values are all made from one cached vector for each token.

    q_nope, q_rope = q_b_proj(norm(q_a_proj(norm(h))))  # or q_proj(norm(h))
    latent, k_rope = kv_a_proj(norm(h))
    k_nope, v = kv_b_proj(norm(latent))
    x = o_proj(attention([q_nope, rope(q_rope)], [k_nope, rope(k_rope)], v))

    `k_nope` and `v` are never computed. The two parts of `kv_b_proj` are applied to the queries and
    to attention's result instead. Ranks split the heads, and each caches every latent vector.
    """

    def __init__(self, builder: LayerBuilder, index: int) -> None:
        weights, config = builder.weights, builder.config
        attention, group = (each.layers[index].attention for each in (config, builder.local_config))
        assert attention is not None and attention.latent is not None and group is not None
        latent, heads = attention.latent, attention.heads
        rank, nope_dim = latent.kv_lora_rank, latent.qk_nope_head_dim
        prefix = f"model.layers.{index}.{config.layout.attention}"
        whole = {
            name: WeightSlice(f"{prefix}.{name}", shape)
            for name, shape in latent_shapes(config.hidden_size, attention).items()
        }
        self._group, self._index, self._all_reduce = group, index, builder.all_reduce

        def local_heads(name: str, dims: Tensor | slice) -> WeightSlice:
            """Selects `dims` of each of this rank's heads in a projection."""
            by_head = torch.arange(whole[name].shape[0]).view(heads, -1)[builder.shard.span(heads)]
            return whole[name]._replace(out_channels=by_head[:, dims].flatten())

        def inner_norm(name: str, size: int) -> Norm:
            return replace(weights.norm(f"{prefix}.{name}", size), eps=_INNER_NORM_EPS)

        self._norm = builder.norm(index, config.layout.mixer_norm)
        q_dims = _rotary_order(latent, nope_dim)
        self._q_b: tuple[Norm, Linear] | None = None
        if latent.q_lora_rank:
            self._q_proj = weights.linear(whole["q_a_proj"])
            q_b_proj = weights.linear(local_heads("q_b_proj", q_dims))
            self._q_b = inner_norm("q_a_layernorm", latent.q_lora_rank), q_b_proj
        else:
            self._q_proj = weights.linear(local_heads("q_proj", q_dims))

        kv_a = whole["kv_a_proj_with_mqa"]._replace(out_channels=_rotary_order(latent, rank))
        self._kv_a_proj = weights.adaptable(weights.unquantized_linear(kv_a), kv_a)
        self._kv_norm = inner_norm("kv_a_layernorm", rank)
        kv_b = [local_heads("kv_b_proj", dims) for dims in (slice(nope_dim), slice(nope_dim, None))]
        kv_b_proj = weights.adaptable(weights.plain_linear(*kv_b), *kv_b)
        keys, values = kv_b_proj.weight.split(list(kv_b_proj.output_sizes))
        self._kv_b = LatentWeights(
            keys.view(group.heads, -1, rank),
            values.view(group.heads, -1, rank),
            latent.scale * group.head_dim**0.5,  # The kernels divide scores by that root.
            kv_b_proj.first_module,
        )
        own_features = builder.shard.span(heads, latent.v_head_dim)
        self._o_proj = weights.linear(whole["o_proj"]._replace(in_channels=own_features))

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        ops, group, cache = ctx.ops, self._group, ctx.cache.layers[self._index]
        stream.x, kv, stream.residual = self._project(ctx, stream)
        fused = ops.attend_one_latent if len(kv) == 1 and not ctx.adapters else None
        if not fused:
            self._store(ctx, kv)
        if self._q_b:
            stream.x = ops.norm_linear(stream.x, None, *self._q_b, ctx.apply_lora)[0]
        cos_sin, table = ctx.cos_sin[group], ctx.block_tables[group]
        if fused:
            stream.x = fused(
                stream.x, kv, self._kv_norm, self._kv_b, cos_sin, ctx.batch, table, cache
            )
        else:
            stream.x = ops.absorb_queries(stream.x, self._kv_b, cos_sin, ctx.batch, ctx.adapters)
            stream.x = ctx.attend[group](stream.x, cache)
            stream.x = ops.expand_values(stream.x, self._kv_b, ctx.batch, ctx.adapters)
        stream.x = self._all_reduce(ops.linear(stream.x, self._o_proj, ctx.apply_lora))

    def keep_last_tokens(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        """Stores every token's latent vector, and trims `stream` to each slot's last token."""
        assert ctx.last_tokens is not None
        stream.x, stream.residual = self.store_kv(ctx, stream)[ctx.last_tokens.indices], None

    def store_kv(self, ctx: ForwardContext, stream: ResidualStream) -> Tensor:
        """Stores every token's latent vector without attending, and returns the hidden state."""
        _, kv, hidden = self._project(ctx, stream)
        self._store(ctx, kv)
        return hidden

    def _project(
        self, ctx: ForwardContext, stream: ResidualStream
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries' first projection, that of `kv_a_proj`, and the hidden state."""
        return ctx.ops.norm_linear_pair(
            stream.x, stream.residual, self._norm, self._q_proj, self._kv_a_proj, ctx.apply_lora
        )

    def _store(self, ctx: ForwardContext, kv: Tensor) -> None:
        group, cache = self._group, ctx.cache.layers[self._index]
        ctx.ops.store_latents(
            kv, self._kv_norm, ctx.cos_sin[group], ctx.batch, ctx.block_tables[group], cache
        )


def _rotary_order(latent: LatentConfig, unrotated: int) -> Tensor:
    """Orders a vector's dimensions so that, after the unrotated ones, pairs are half apart."""
    rotated = torch.arange(latent.qk_rope_head_dim)
    if latent.rope_interleave:
        rotated = rotated.view(-1, 2).T.flatten()
    return torch.cat([torch.arange(unrotated), unrotated + rotated])
