"""Assembles the layers of Gemma and of OLMo.

Unlike Llama, they norm each sublayer's output before adding it to the residual. Gemma 4 may add
experts beside the MLP and an embedding for each layer, and it scales each layer's result.
"""

from functools import partial

import torch
from torch import Tensor

from headrace.kernels.state import Norm
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.models.attention import SelfAttention
from headrace.worker.models.layers import LayerBuilder, Mlp, ResidualStream
from headrace.worker.models.model import ForwardContext
from headrace.worker.models.moe import RoutedExperts


class GemmaLayers:
    """All the layers of a model, run in order."""

    def __init__(self, builder: LayerBuilder) -> None:
        self._layers = [GemmaLayer(builder, index) for index in range(len(builder.config.layers))]

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        # These depend on the token embeddings, which the first layer may overwrite.
        per_layer_inputs = [
            layer.embedding.look_up(ctx, stream.x) if layer.embedding else None
            for layer in self._layers
        ]
        for index, layer in enumerate(self._layers):
            per_layer_input = per_layer_inputs[index]
            if index:
                stream.tap(ctx, index)
            if ctx.last_tokens and layer is self._layers[-1]:
                layer.attention.keep_last_tokens(ctx, stream)
                if per_layer_input is not None:
                    per_layer_input = per_layer_input[ctx.last_tokens.indices]
                ctx = ctx.last_tokens.ctx
            layer(ctx, stream, per_layer_input)


class GemmaLayer:
    """One decoder layer. Each norm below has its own weight, and OLMo lacks the inner ones.

    h += norm(attention(norm(h)))
    h += norm(mlp(norm(h)))             # with `ParallelMoe` beside the MLP, if the layer is sparse
    h += embedding(h, per_layer_input)  # if the model has per-layer embeddings
    h *= layer_scalar                   # in Gemma 4
    """

    def __init__(self, builder: LayerBuilder, index: int) -> None:
        config = builder.config
        self.attention = SelfAttention(builder, index)
        self._post_attention_norm = builder.norm(index, "post_attention_layernorm")
        mlp = Mlp(builder, index)
        self._mlp = ParallelMoe(builder, index, mlp) if config.layers[index].sparse else mlp
        self._post_mlp_norm = builder.norm(index, "post_feedforward_layernorm")
        self.embedding = PerLayerEmbedding(builder, index) if config.per_layer_size else None
        self._layer_scalar = None
        if config.layer_scalars:
            self._layer_scalar = builder.weights.float32(f"model.layers.{index}.layer_scalar", (1,))

    def __call__(
        self, ctx: ForwardContext, stream: ResidualStream, per_layer_input: Tensor | None
    ) -> None:
        ops = ctx.ops
        self.attention(ctx, stream)
        stream.x = ops.rms_norm(stream.x, self._post_attention_norm)
        self._mlp(ctx, stream)
        assert stream.residual is not None
        stream.x = ops.rms_norm(stream.x, self._post_mlp_norm)
        if self.embedding and per_layer_input is not None:
            stream.residual = ops.add(stream.x, stream.residual)
            stream.x = self.embedding(ctx, stream.residual, per_layer_input)
        if self._layer_scalar is not None:
            stream.x = ops.add(stream.x, stream.residual, self._layer_scalar)
            stream.residual = None


class ParallelMoe:
    """Gemma 4's experts, which run beside the dense MLP on the same hidden state `h`.

    x = norm(mlp(norm(h))) + norm(experts(norm(h), router(norm(h))))
    """

    def __init__(self, builder: LayerBuilder, index: int, mlp: Mlp) -> None:
        weights, config, prefix = builder.weights, builder.config, f"model.layers.{index}"
        assert config.experts is not None
        num_experts, hidden = config.experts.count, config.hidden_size
        self._mlp, self._all_reduce = mlp, builder.all_reduce
        # The router's input is divided by sqrt(hidden), which is folded into its norm's weight.
        router_scale = weights.float32(
            f"{prefix}.router.scale", (hidden,), lambda stored: stored * hidden**-0.5
        )
        router_norm = Norm(router_scale, config.norm_eps, weights.dtype)
        expert_scales = weights.float32(f"{prefix}.router.per_expert_scale", (num_experts,))
        self._routed = RoutedExperts(builder, index, router_norm, expert_scales)
        self._pre_moe_norm = builder.norm(index, "pre_feedforward_layernorm_2")
        self._post_mlp_norm = builder.norm(index, "post_feedforward_layernorm_1")
        self._post_moe_norm = builder.norm(index, "post_feedforward_layernorm_2")

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        ops = ctx.ops
        normed, h = ops.normed_sum(stream.x, stream.residual, self._pre_moe_norm)
        dense = partial(self._mlp.local_output, ctx, ResidualStream(h))
        moe_output, mlp_output = self._routed.beside(ctx, normed, h, dense)
        stream.residual = h
        stream.x = ops.add(
            ops.rms_norm(self._all_reduce(mlp_output), self._post_mlp_norm),
            ops.rms_norm(self._all_reduce(moe_output), self._post_moe_norm),
        )


class PerLayerEmbedding:
    """A small embedding of each token that Gemma 4 feeds into one layer. Every rank has all of it.

    per_layer_input = (norm(input_proj(token_embedding) / sqrt(hidden)) + table[token]) / sqrt(2)
    x = norm(out_proj(gelu(gate_proj(h)) * per_layer_input))
    """

    def __init__(self, builder: LayerBuilder, index: int) -> None:
        weights, config, prefix = builder.weights, builder.config, f"model.layers.{index}"
        size, hidden, vocab_size = config.per_layer_size, config.hidden_size, config.vocab_size
        self._dtype = weights.dtype

        # The checkpoint has all layers' tables in one matrix, and their projections in another.
        total_size = len(config.layers) * size
        this_layer = slice(index * size, (index + 1) * size)
        table = WeightSlice(
            "model.embed_tokens_per_layer", (vocab_size, total_size), in_channels=this_layer
        )
        self._table = weights.embedding(table, vocab_size)
        self._table_scale = torch.tensor(size**0.5).to(weights.dtype).item()
        self._picture_id = config.vision.per_layer_token_id if config.vision else -1
        self._input_proj = weights.unquantized_linear(
            WeightSlice("model.per_layer_model_projection", (total_size, hidden), this_layer)
        )
        # Dividing a norm's input by sqrt(hidden) is the same as multiplying its eps by hidden.
        norm_weight = weights.float32("model.per_layer_projection_norm.weight", (size,))
        self._input_norm = Norm(norm_weight, config.norm_eps * hidden, weights.dtype)
        self._sqrt_half = torch.full((1,), 0.5**0.5, device=weights.device)

        self._gate_proj = weights.unquantized_linear(
            WeightSlice(f"{prefix}.per_layer_input_gate", (size, hidden))
        )
        self._out_proj = weights.unquantized_linear(
            WeightSlice(f"{prefix}.per_layer_projection", (hidden, size))
        )
        self._out_norm = builder.norm(index, "post_per_layer_input_norm")

    def look_up(self, ctx: ForwardContext, token_embeddings: Tensor) -> Tensor:
        """Returns this layer's `per_layer_input`, [tokens, per_layer_size]."""
        ops = ctx.ops
        projected = ops.rms_norm(ops.logits(token_embeddings, self._input_proj), self._input_norm)
        looked_up = projected.new_empty(projected.shape)
        ops.embed(ctx.batch.token_ids, self._table, looked_up, self._table_scale, self._picture_id)
        return ops.add(projected, looked_up, self._sqrt_half)

    def __call__(self, ctx: ForwardContext, x: Tensor, per_layer_input: Tensor) -> Tensor:
        ops = ctx.ops
        x = ops.gate(ops.logits(x, self._gate_proj), per_layer_input, "gelu", self._dtype)
        return ops.rms_norm(ops.linear(x, self._out_proj), self._out_norm)
