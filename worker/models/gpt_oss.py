"""Defines gpt-oss's mixture of experts, which `LlamaLayers` runs in place of each MLP."""

from headrace.kernels.state import ClampedSwiglu, Experts, Linear
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.models.layers import LayerBuilder, ResidualStream, adapted_logits
from headrace.worker.models.model import ForwardContext


class ClampedMoe:
    """A mixture of experts with a clamped SwiGLU, in which the router and the experts have biases.

    x = experts(norm(h), router(norm(h)))
    """

    def __init__(self, builder: LayerBuilder, index: int) -> None:
        weights, config = builder.weights, builder.config.experts
        assert config is not None and config.clamped_swiglu is not None
        prefix, hidden = f"model.layers.{index}.mlp", builder.config.hidden_size
        self._norm = builder.norm(index, "post_attention_layernorm")
        self._all_reduce = builder.all_reduce
        self._router = builder.router(index, f"{prefix}.router")

        # The stored channels alternate between the gate and the up projection.
        local = builder.mlp_span(config.size)
        gate_up = WeightSlice(f"{prefix}.experts.gate_up_proj", (2 * config.size, hidden))
        gate = gate_up._replace(out_channels=slice(2 * local.start, 2 * local.stop, 2))
        up = gate_up._replace(out_channels=slice(2 * local.start + 1, 2 * local.stop, 2))
        down = WeightSlice(f"{prefix}.experts.down_proj", (hidden, config.size), in_channels=local)

        def stack(*parts: WeightSlice) -> Linear:
            places = [(expert, config.count) for expert in range(config.count)]
            matrices = [
                tuple(part._replace(in_stack=place, transposed=True) for part in parts)
                for place in places
            ]
            return weights.linear_stack(matrices, biased=True)

        self._experts = Experts(
            *builder.adaptable_experts(index, stack(gate, up), stack(down)),
            config.top_k,
            config.normalized,
            router_bias=weights.float32(f"{prefix}.router.bias", (config.count,)),
            clamped=ClampedSwiglu(*config.clamped_swiglu),
        )

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        assert ctx.moe is not None
        normed, stream.residual = ctx.ops.normed_sum(stream.x, stream.residual, self._norm)
        scores = adapted_logits(ctx.ops, normed, self._router, ctx.router_lora)
        stream.x = self._all_reduce(ctx.moe(normed, scores, self._experts))
