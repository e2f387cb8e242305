"""Assembles Llama's layers. With a few switches they serve Mistral, Mixtral, Qwen and gpt-oss."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from headrace.worker.loading.slices import WeightSlice
from headrace.worker.models.delta import GatedDeltaNet
from headrace.worker.models.gpt_oss import ClampedMoe
from headrace.worker.models.layers import (
    LayerBuilder,
    Mlp,
    ResidualStream,
    SelfAttention,
    adapted_logits,
    load_experts,
)
from headrace.worker.models.model import ForwardContext


class LlamaLayers:
    """All the layers of a model, run in order. Each consists of two sublayers:

    h += attention(norm(h))  # `SelfAttention` or `GatedDeltaNet`
    h += mlp(norm(h))        # `Mlp`, `SparseMlp` or `ClampedMoe`
    """

    def __init__(self, builder: LayerBuilder) -> None:
        self._sublayers: list[Callable[[ForwardContext, ResidualStream], None]] = []
        moe = ClampedMoe if builder.config.model_type == "gpt_oss" else SparseMlp
        for index, layer in enumerate(builder.config.layers):
            if layer.attention:
                self._sublayers.append(SelfAttention(builder, index))
            else:
                self._sublayers.append(GatedDeltaNet(builder, index))
            if layer.sparse:
                self._sublayers.append(moe(builder, index))
            else:
                norm = builder.norm(index, "post_attention_layernorm")
                self._sublayers.append(Mlp(builder, index, norm, "silu"))

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        *earlier, last_attention, last_mlp = self._sublayers
        for index, sublayer in enumerate(earlier, 1):
            sublayer(ctx, stream)
            if index % 2 == 0:
                stream.tap(ctx, index // 2)
        if ctx.last_tokens:
            assert isinstance(last_attention, SelfAttention)
            last_attention.keep_last_tokens(ctx, stream)
            ctx = ctx.last_tokens.ctx
        last_attention(ctx, stream)
        last_mlp(ctx, stream)


class SparseMlp:
    """A mixture of experts, with an optional shared expert that every token goes through.

    x = experts(norm(h), router(norm(h)))
    x += sigmoid(shared_gate(norm(h))) * shared_expert(norm(h))
    """

    def __init__(self, builder: LayerBuilder, index: int) -> None:
        weights, config = builder.weights, builder.config
        assert config.experts is not None
        hidden = config.hidden_size
        prefix = f"model.layers.{index}.block_sparse_moe"  # Mixtral's name for the module.
        if not weights.has_matrix(f"{prefix}.gate"):
            prefix = f"model.layers.{index}.mlp"
        self._norm = builder.norm(index, "post_attention_layernorm")
        self._all_reduce = builder.all_reduce
        self._router = builder.router(index, f"{prefix}.gate")
        self._experts = load_experts(builder, index, f"{prefix}.experts")
        self._shared_expert = None
        if config.layers[index].intermediate_size:
            self._shared_expert = Mlp(builder, index, self._norm, "silu", "mlp.shared_expert")
            gate = WeightSlice(f"{prefix}.shared_expert_gate", (1, hidden))
            self._shared_gate = weights.adaptable(weights.unquantized_linear(gate), gate)

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        ops, moe, dtype = ctx.ops, ctx.moe, self._norm.dtype
        assert moe is not None
        normed, h = ops.normed_sum(stream.x, stream.residual, self._norm)

        route = partial(adapted_logits, ops, normed, self._router, ctx.router_lora)
        # Only one parallel branch may call `apply_lora`, so an adapted router runs before both.
        scores = route() if ctx.router_lora else None

        def routed() -> Tensor:
            return moe(normed, route() if scores is None else scores, self._experts)

        def shared(expert: Mlp) -> Tensor:
            inner = ResidualStream(h)
            expert.gate_up(ctx, inner)
            # The gate is one number for each token, so it can be applied before `down_proj`.
            gates = adapted_logits(ops, normed, self._shared_gate, ctx.apply_lora)
            gated = ops.gate(gates, inner.x, "sigmoid", dtype)
            return ops.linear(gated, expert.down_proj, ctx.apply_lora)

        if self._shared_expert:
            x, shared_x = ops.in_parallel(len(h), routed, partial(shared, self._shared_expert))
            x = ops.add(shared_x, x)
        else:
            x = routed()
        stream.x, stream.residual = self._all_reduce(x), h
