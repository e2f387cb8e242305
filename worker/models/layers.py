"""Defines the sublayers that model families share: attention, the MLP and the experts' weights.

A sublayer's constructor allocates its weights, and `__call__` is its forward pass. That pass first
adds `stream.x` to `stream.residual`, which gives the hidden state `h` of the equations. It ends
with the sublayer's output in `stream.x`, already summed over the tensor-parallel ranks.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.checkpoint.families.expert_layouts import MIXTRAL_NAMES
from headrace.checkpoint.families.projections import attention_shapes, mlp_shapes, moe_module
from headrace.checkpoint.sharding import WHOLE
from headrace.kernels.interface import LoraFn, Ops
from headrace.kernels.state import Activation, Experts, Linear, Norm
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from headrace.worker.models.model import ForwardContext
from headrace.worker.models.rope import rotary_order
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

    def tap(self, ctx: ForwardContext, layer: int) -> None:
        """Copies the hidden state as the input of `layer`, if a draft head reads that."""
        for index, out in ctx.taps:
            if index == layer:
                ctx.ops.copy_sum(self.x, self.residual, out)


class LayerBuilder:
    """Creates a layer's weights for this rank, and sums partial results across the ranks."""

    def __init__(self, weights: Weights, ranks: Ranks | None) -> None:
        self.weights = weights
        self.shard = weights.shard
        self.config = weights.config
        """The settings of the whole model."""
        self.local_config = weights.shard.local
        """The same settings with this rank's head counts."""
        self._ranks = ranks

    def norm(self, index: int, name: str) -> Norm:
        """Allocates the RMSNorm `name` of layer `index`, over the hidden size."""
        return self.weights.norm(f"model.layers.{index}.{name}", self.config.hidden_size)

    def mlp_span(self, size: int) -> slice:
        """Returns this rank's slice of an intermediate size, which cuts no quantized group short.

        The ranks' slices may therefore differ in length by one unit.
        """
        unit = math.gcd(size, self.weights.split_unit)
        if size // unit < self.shard.ranks:
            unit = 1
        return self.shard.span(size // unit, unit)

    def router(self, index: int, module: str) -> Linear:
        """Allocates the router of layer `index`, which the checkpoint calls `module`."""
        assert self.config.experts is not None
        stored = WeightSlice(module, (self.config.experts.count, self.config.hidden_size))
        adapted = stored._replace(module=moe_module(index, "router"))
        return self.weights.adaptable(self.weights.unquantized_linear(stored), adapted)

    def adaptable_experts(self, index: int, gate_up: Linear, down: Linear) -> tuple[Linear, Linear]:
        """Returns the two stacks of layer `index`'s experts, after letting LoRA target them."""
        assert self.config.experts is not None
        count, size = self.config.experts.count, self.config.experts.size
        gate_part, up_part, down_part = (
            part._replace(module=moe_module(index, name), in_stack=(0, count))
            for name, part in _mlp_slices_by_name(self, size).items()
        )
        adaptable = self.weights.adaptable
        return adaptable(gate_up, gate_part, up_part), adaptable(down, down_part)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of every rank's `x`."""
        return x if self._ranks is None else self._ranks.all_reduce(x, self.weights.dtype)


class SelfAttention:
    """Causal grouped-query attention over the paged KV cache, split across ranks by heads.

    q, k, v = qkv_proj(norm(h))
    x = o_proj(attention(rope(q), rope(k), v))

    The config can add norms on each head of q, k and v, a sigmoid gate on the attention's output
    (Qwen3.5) or sinks (gpt-oss), or have the layer read an earlier layer's KV (Gemma 4).
    """

    def __init__(self, builder: LayerBuilder, index: int, input_size: int | None = None) -> None:
        """`input_size` is the width of the input of `qkv_proj`, if that is not the hidden size."""
        weights, config, layer = builder.weights, builder.config, builder.config.layers[index]
        attention, group = layer.attention, builder.local_config.layers[index].attention
        assert attention is not None and attention.rope is not None and group is not None
        prefix, shapes = f"model.layers.{index}.self_attn", attention_shapes(config, layer)
        head_dim = attention.head_dim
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
        self.norm = builder.norm(index, "input_layernorm")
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
        if config.qk_norm:
            # The kernels always scale scores by 1 / sqrt(head_dim), so any other scale is folded
            # into the weight of the query norm.
            scale = config.attention_scale * head_dim**0.5 if config.attention_scale else 1
            q_norm = weights.norm(f"{prefix}.q_norm", head_dim, scale, qk_order)
            k_norm = q_norm  # A layer without keys still has to pass a norm for them.
            if self._has_own_kv:
                k_norm = weights.norm(f"{prefix}.k_norm", head_dim, 1, qk_order)
            self._head_norms = q_norm, k_norm
            if config.v_norm:
                self._head_norms += (Norm(torch.ones_like(q_norm.weight), q_norm.eps),)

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
        q = self.rope_and_store(ctx, x)
        output = ctx.attend[self._group](q, ctx.cache.layers[self._kv_layer], self._sinks)
        if self._gate_size:
            return ctx.ops.gate(x[:, -self._gate_size :], output, "sigmoid", self._dtype)
        return output

    def rope_and_store(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """Takes the output of `qkv_proj`, stores its keys and values, and returns its queries."""
        group, qkv = self._group, x[:, : x.shape[1] - self._gate_size]
        store_in = ctx.cache.layers[self._kv_layer] if self._has_own_kv else None
        return ctx.ops.rope_and_store(
            qkv, self._head_norms, ctx.cos_sin[group], ctx.batch, ctx.block_tables[group], store_in
        )


class Mlp:
    """A gated MLP, split across ranks along its intermediate size.

    gate, up = gate_up_proj(norm(h))
    x = down_proj(activation(gate) * up)
    """

    def __init__(
        self,
        builder: LayerBuilder,
        index: int,
        norm: Norm,
        activation: Activation,
        name: str = "mlp",
    ) -> None:
        weights, size = builder.weights, builder.config.layers[index].intermediate_size
        gate, up, down = _mlp_slices(builder, f"model.layers.{index}.{name}", size)
        self._norm = norm
        self._activation = activation
        self._all_reduce = builder.all_reduce
        biased = builder.config.mlp_bias
        self._gate_up_proj = weights.linear(gate, up, biased=biased, gated=activation == "silu")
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
            gate, up = stream.x.chunk(2, 1)
            stream.x = ops.gate(gate, up, self._activation, self._norm.dtype)


def adapted_logits(ops: Ops, x: Tensor, small: Linear, apply_lora: LoraFn | None) -> Tensor:
    """Returns `ops.logits(x, small)` with any adapters applied, for a router or a gate."""
    out = ops.logits(x, small)
    return apply_lora(x, out, small, False) if apply_lora else out


def load_experts(
    builder: LayerBuilder,
    layer: int,
    prefix: str,
    activation: Activation = "silu",
    expert_scales: Tensor | None = None,
) -> Experts:
    """Allocates a layer's experts. Each rank holds a slice of every expert, as it does of an MLP.

    A checkpoint stores either three matrices for each expert, or two stacks for all of them.
    """
    config, weights = builder.config.experts, builder.weights
    assert config is not None
    hidden, size = builder.config.hidden_size, config.size
    local = builder.mlp_span(size)
    local_up = slice(size + local.start, size + local.stop)  # In a stack, up follows gate.
    gate_up_name, down_name = f"{prefix}.gate_up_proj", f"{prefix}.down_proj"

    def expert_slices(index: int) -> tuple[WeightSlice, WeightSlice, WeightSlice]:
        if not weights.has_matrix(gate_up_name):
            return _mlp_slices(builder, f"{prefix}.{index}", size)
        in_stack = index, config.count
        return (
            WeightSlice(gate_up_name, (2 * size, hidden), local, in_stack=in_stack),
            WeightSlice(gate_up_name, (2 * size, hidden), local_up, in_stack=in_stack),
            WeightSlice(down_name, (hidden, size), in_channels=local, in_stack=in_stack),
        )

    experts = [expert_slices(index) for index in range(config.count)]
    gate_up_proj = weights.linear_stack([(gate, up) for gate, up, _ in experts])
    down_proj = weights.linear_stack([(down,) for _, _, down in experts])
    stacks = builder.adaptable_experts(layer, gate_up_proj, down_proj)
    return Experts(*stacks, config.top_k, config.normalized, activation, expert_scales)


def _mlp_slices(
    builder: LayerBuilder, prefix: str, size: int
) -> tuple[WeightSlice, WeightSlice, WeightSlice]:
    """Returns this rank's slices of the gate, up and down projections of an MLP."""
    renamed = MIXTRAL_NAMES if builder.config.model_type == "mixtral" else {}
    gate, up, down = (
        part._replace(module=f"{prefix}.{renamed.get(name, name)}")
        for name, part in _mlp_slices_by_name(builder, size).items()
    )
    return gate, up, down


def _mlp_slices_by_name(builder: LayerBuilder, size: int) -> dict[str, WeightSlice]:
    local = builder.mlp_span(size)
    return {
        name: WeightSlice(name, shape, *((WHOLE, local) if name == "down_proj" else (local, WHOLE)))
        for name, shape in mlp_shapes(builder.config.hidden_size, size).items()
    }
