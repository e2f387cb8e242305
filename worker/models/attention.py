"""Defines the attention sublayer, with the switches that the families need."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from headrace.checkpoint.families.projections import attention_shapes
from headrace.checkpoint.sharding import WHOLE
from headrace.kernels.state import Norm, QueryScale
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.models.layers import LayerBuilder, ResidualStream
from headrace.worker.models.model import ForwardContext
from headrace.worker.models.rope import rotary_order


class SelfAttention:
    """Causal grouped-query attention over the paged KV cache, split across ranks by heads.

    q, k, v = qkv_proj(norm(h))
    x = o_proj(attention(rope(q), rope(k), v))

    The config can add norms on q, k and v, a sigmoid gate on the attention's output (Qwen3.5) or
    sinks (gpt-oss), or have the layer read an earlier layer's KV (Gemma 4).
    """

    def __init__(self, builder: LayerBuilder, index: int, input_size: int | None = None) -> None:
        """`input_size` is the width of the input of `qkv_proj`, if that is not the hidden size."""
        weights, config, layer = builder.weights, builder.config, builder.config.layers[index]
        attention, group = layer.attention, builder.local_config.layers[index].attention
        assert attention is not None and group is not None
        prefix = f"model.layers.{index}.{config.layout.attention}"
        shapes, head_dim = attention_shapes(config, layer), attention.head_dim
        self._group = group  # The layer's cache group, which has this rank's head counts.
        self._all_reduce = builder.all_reduce
        self._dtype = weights.dtype
        self._has_own_kv = layer.kv_from is None
        self._kv_layer = index if layer.kv_from is None else layer.kv_from
        self._gate_size = group.heads * head_dim if config.gated_attention else 0
        qk_order = rotary_order(attention.rope, head_dim)

        def local_heads(
            name: str, heads: int, dims: slice | Tensor = WHOLE, gates: bool = False
        ) -> WeightSlice:
            """Selects this rank's heads of a projection, each with its dimensions in order `dims`.

            A gated `q_proj` stores each head's query and then its gate; `gates` selects the latter.
            """
            parts = 2 if config.gated_attention and name == "q_proj" else 1
            channels: slice | Tensor = builder.shard.span(heads, parts * head_dim)
            if parts > 1 or dims is not WHOLE:
                by_head = torch.arange(shapes[name][0])[channels].view(-1, parts, head_dim)
                channels = by_head[:, int(gates), dims].flatten()
            out_features, in_features = shapes[name]
            shape = out_features, input_size or in_features
            return WeightSlice(f"{prefix}.{name}", shape, channels)

        # One matmul gives q, then any k and v, then any gates.
        fused = [local_heads("q_proj", attention.heads, qk_order)]
        if self._has_own_kv:
            v_name = "k_proj" if layer.keys_as_values else "v_proj"
            fused.append(local_heads("k_proj", attention.kv_heads, qk_order))
            fused.append(local_heads(v_name, attention.kv_heads))
        else:
            for name in ("k_proj", "v_proj", "k_norm"):
                weights.checkpoint.ignore(f"{prefix}.{name}")
        if config.gated_attention:
            fused.append(local_heads("q_proj", attention.heads, gates=True))
        self._joint_norms: list[Norm] = []
        self._average = builder.average if builder.shard.ranks > 1 else None
        if config.joint_qk_norm:
            self._joint_norms = [
                weights.norm(f"{prefix}.{name}", part.shape[0], order=part.out_channels)
                for name, part in zip(("q_norm", "k_norm"), fused, strict=False)
            ]
        if config.layout.fused_qkv:
            fused = _within(f"{prefix}.{config.layout.fused_qkv}", fused)
        self.norm = builder.norm(index, config.layout.mixer_norm)
        self.qkv_proj = weights.linear(*fused, biased=config.qkv_bias)
        o_proj = WeightSlice(
            f"{prefix}.o_proj",
            shapes["o_proj"],
            in_channels=builder.shard.span(attention.heads, head_dim),
        )
        self.o_proj = weights.linear(o_proj, biased=config.output_bias)

        self._sinks = None
        if config.attention_sinks:
            own_heads = builder.shard.span(attention.heads)
            self._sinks = weights.float32(
                f"{prefix}.sinks", (attention.heads,), lambda stored: stored[own_heads]
            )

        self._head_norms: tuple[Norm, ...] = ()
        # The kernels always scale scores by 1 / sqrt(head_dim), so any other scale is applied to
        # the queries: for free in their norm's weight, if they have a norm.
        scale = config.attention_scale * head_dim**0.5 if config.attention_scale else 1.0
        factor = 1.0 if config.qk_norm or math.isclose(scale, 1) else scale
        self._query_scale = None
        if factor != 1 or config.query_growth:
            self._query_scale = QueryScale(factor, *(config.query_growth or ()))
        if config.qk_norm:
            q_norm = weights.norm(f"{prefix}.q_norm", head_dim, scale, qk_order)
            k_norm = q_norm  # A layer without keys still has to pass a norm for them.
            if self._has_own_kv:
                k_norm = weights.norm(f"{prefix}.k_norm", head_dim, 1, qk_order)
            self._head_norms = q_norm, k_norm
            if config.v_norm:
                self._head_norms += (Norm(torch.ones_like(q_norm.weight), q_norm.eps),)

        # Whether `ops.attend_one_token`, which fuses RoPE with attention, has all these switches.
        self._can_fuse = (
            self._has_own_kv
            and head_dim in (16, 32, 64, 128, 256, 512)
            and not (self._joint_norms or self._query_scale or group.score_cap)
        )

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        stream.x, stream.residual = ctx.ops.norm_linear(
            stream.x, stream.residual, self.norm, self.qkv_proj, ctx.apply_lora
        )
        stream.x = self.attend(ctx, stream.x)
        stream.x = self._all_reduce(ctx.ops.linear(stream.x, self.o_proj, ctx.apply_lora))

    def keep_last_tokens(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        """Stores every token's keys and values, and trims `stream` to each slot's last token.

        The layer can then run as usual, with the context `ctx.last_tokens.ctx`.
        """
        assert ctx.last_tokens is not None
        stream.x, stream.residual = self.store_kv(ctx, stream)[ctx.last_tokens.indices], None

    def store_kv(self, ctx: ForwardContext, stream: ResidualStream) -> Tensor:
        """Stores every token's keys and values without attending, and returns the hidden state."""
        qkv, hidden = ctx.ops.norm_linear(
            stream.x, stream.residual, self.norm, self.qkv_proj, ctx.apply_lora
        )
        self.rope_and_store(ctx, qkv)
        return hidden

    def attend(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """Takes the output of `qkv_proj`, stores its keys and values, and attends."""
        group, cache, fused = (
            self._group,
            ctx.cache.layers[self._kv_layer],
            ctx.ops.attend_one_token,
        )
        if fused and self._can_fuse and len(x) == 1:
            output = fused(
                x[:, : x.shape[1] - self._gate_size], self._head_norms, ctx.cos_sin[group],
                ctx.batch, ctx.block_tables[group], cache, group.window, self._sinks,
            )  # fmt: skip
        else:
            output = ctx.attend[group](self.rope_and_store(ctx, x), cache, self._sinks)
        if self._gate_size:
            return ctx.ops.gate(x[:, -self._gate_size :], output, "sigmoid", self._dtype)
        return output

    def rope_and_store(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """Takes the output of `qkv_proj`, stores its keys and values, and returns its queries."""
        group, qkv = self._group, x[:, : x.shape[1] - self._gate_size]
        store_in = ctx.cache.layers[self._kv_layer] if self._has_own_kv else None
        if self._joint_norms:
            q_norm, k_norm = self._joint_norms
            ctx.ops.joint_qk_norm(qkv, q_norm, k_norm, self._average)
        cos_sin, table = ctx.cos_sin[group], ctx.block_tables[group]
        return ctx.ops.rope_and_store(
            qkv, self._head_norms, cos_sin, ctx.batch, table, store_in, self._query_scale
        )


def _within(module: str, parts: list[WeightSlice]) -> list[WeightSlice]:
    """Returns the same slices of a matrix `module` that holds the parts' matrices in order."""
    *starts, total = accumulate((part.shape[0] for part in parts), initial=0)
    moved = []
    for start, part in zip(starts, parts, strict=True):
        own = part.out_indices
        channels = (
            slice(start + own.start, start + own.stop) if isinstance(own, range) else own + start
        )
        moved.append(WeightSlice(module, (total, part.shape[1]), channels))
    return moved
