"""Defines the mixture of experts: a layer's router and routed experts, and the usual sublayer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from headrace.checkpoint.families.layout import MlpNames
from headrace.checkpoint.families.projections import expert_latent_shapes, moe_module
from headrace.kernels.interface import LoraFn, Ops
from headrace.kernels.state import ClampedSwiglu, Experts, Linear, Norm
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.models.layers import LayerBuilder, Mlp, ResidualStream
from headrace.worker.models.model import ForwardContext


class SparseMlp:
    """A mixture of experts, with an optional shared expert that every token goes through.

    x = experts(norm(h), router(norm(h)))
    x += shared_expert(norm(h)) * sigmoid(shared_gate(norm(h)))  # Only Qwen has the gate.
    """

    def __init__(self, builder: LayerBuilder, index: int) -> None:
        weights, config = builder.weights, builder.config
        self._norm = builder.norm(index, config.layout.mlp_norm)
        self._all_reduce = builder.all_reduce
        self._routed = RoutedExperts(builder, index)
        self._shared_expert = self._shared_gate = None
        if config.layers[index].intermediate_size:
            self._shared_expert = Mlp(builder, index, self._norm)
            if name := config.layout.shared_expert_gate:
                gate = WeightSlice(f"model.layers.{index}.{name}", (1, config.hidden_size))
                self._shared_gate = weights.adaptable(weights.unquantized_linear(gate), gate)

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        ops = ctx.ops
        normed, h = ops.normed_sum(stream.x, stream.residual, self._norm)

        def shared(expert: Mlp) -> Tensor:
            inner = ResidualStream(h)
            expert.gate_up(ctx, inner)
            if self._shared_gate:  # It is one number for each token, so it can precede `down_proj`.
                gates = _adapted_logits(ops, normed, self._shared_gate, ctx.apply_lora)
                inner.x = ops.gate(gates, inner.x, "sigmoid", self._norm.dtype)
            return ops.linear(inner.x, expert.down_proj, ctx.apply_lora)

        if self._shared_expert:
            x, shared_x = self._routed.beside(ctx, normed, h, partial(shared, self._shared_expert))
            x = ops.add(shared_x, x)
        else:
            x = self._routed(ctx, normed, h)
        stream.x, stream.residual = self._all_reduce(x), h


class LatentSparseMlp:
    """A mixture of experts whose routed experts work on a narrower projection, as in Nemotron.

    x = fc2(experts(fc1(norm(h)), router(norm(h)))) + shared_expert(norm(h))

    Every rank holds all of `fc1` and `fc2`, and applies `fc2` to its share of the experts' output.
    """

    def __init__(self, builder: LayerBuilder, index: int) -> None:
        self._norm = builder.norm(index, builder.config.layout.mlp_norm)
        self._all_reduce = builder.all_reduce
        self._routed = RoutedExperts(builder, index, router_norm=self._norm)
        self._shared_expert = Mlp(builder, index, self._norm)
        self._fc1, self._fc2 = (
            builder.weights.linear(WeightSlice(f"model.layers.{index}.{name}", shape))
            for name, shape in expert_latent_shapes(builder.config).items()
        )

    def __call__(self, ctx: ForwardContext, stream: ResidualStream) -> None:
        ops = ctx.ops
        x, h = ops.norm_linear(stream.x, stream.residual, self._norm, self._fc1, ctx.apply_lora)
        shared = partial(self._shared_expert.local_output, ctx, ResidualStream(h))
        x, shared_x = self._routed.beside(ctx, x, h, shared)
        # Both matmuls may give partial sums, which `add` takes only as its first term.
        ops.copy_sum(shared_x, None, whole := torch.empty_like(h))
        x = ops.add(ops.linear(x, self._fc2, ctx.apply_lora), whole)
        stream.x, stream.residual = self._all_reduce(x), h


class RoutedExperts:
    """A layer's router and experts. Each rank holds a slice of every expert, or some of them whole.

    The methods take the experts' input `x` and the hidden state `h`, and return this rank's share.
    """

    def __init__(
        self,
        builder: LayerBuilder,
        index: int,
        router_norm: Norm | None = None,
        gains: Tensor | None = None,
    ) -> None:
        """With `router_norm`, the router reads that norm of `h`. For `gains`, see `Experts`."""
        weights, model, config = builder.weights, builder.config, builder.config.experts
        assert config is not None
        router = WeightSlice(
            f"model.layers.{index}.{model.layout.router}", (config.count, model.hidden_size)
        )
        self._router_norm = router_norm
        self._router = weights.adaptable(
            weights.unquantized_linear(router), router._replace(module=moe_module(index, "router"))
        )
        router_bias = choice_bias = None
        if config.biased:
            router_bias = weights.float32(f"{router.module}.bias", (config.count,))
        if config.sigmoid:
            name = f"model.layers.{index}.{model.layout.choice_bias}"
            choice_bias = weights.float32(name, (config.count,))
        if config.scale != 1:
            gains = torch.full((config.count,), config.scale, device=weights.device)
        self._experts = Experts(
            *_load_stacks(builder, index),
            config.top_k,
            config.normalized,
            model.activation,
            gains,
            router_bias,
            ClampedSwiglu(*config.clamped_swiglu) if config.clamped_swiglu else None,
            choice_bias,
            config.groups,
            builder.shard.held_experts,
        )

    def __call__(
        self, ctx: ForwardContext, x: Tensor, h: Tensor, scores: Tensor | None = None
    ) -> Tensor:
        assert ctx.moe is not None
        return ctx.moe(x, self._scores(ctx, x, h) if scores is None else scores, self._experts)

    def beside(
        self, ctx: ForwardContext, x: Tensor, h: Tensor, mlp: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns the experts' output and that of `mlp`, which may run at the same time."""
        # Only one parallel branch may call `apply_lora`, so an adapted router runs before both.
        scores = self._scores(ctx, x, h) if ctx.router_lora else None
        return ctx.ops.in_parallel(len(h), partial(self, ctx, x, h, scores), mlp)

    def _scores(self, ctx: ForwardContext, x: Tensor, h: Tensor) -> Tensor:
        if self._router_norm:
            x = ctx.ops.rms_norm(h, self._router_norm)
        return _adapted_logits(ctx.ops, x, self._router, ctx.router_lora)


def _adapted_logits(ops: Ops, x: Tensor, small: Linear, apply_lora: LoraFn | None) -> Tensor:
    """Returns `ops.logits(x, small)` with any adapters applied, for a router or a gate."""
    out = ops.logits(x, small)
    return apply_lora(x, out, small, False) if apply_lora else out


def _load_stacks(builder: LayerBuilder, index: int) -> tuple[Linear, Linear]:
    """Allocates the `gate_up` and `down` stacks of a layer's experts, and lets LoRA target them."""
    weights, config = builder.weights, builder.config.experts
    assert config is not None
    prefix = f"model.layers.{index}.{builder.config.layout.experts}"
    held = builder.shard.held_experts or range(config.count)
    if builder.shard.held_experts:
        builder = builder.unsplit()
    experts = [_stored_slices(builder, prefix, expert) for expert in range(config.count)]
    gate_up = weights.linear_stack([tuple(parts[:-1]) for parts in experts], config.biased, held)
    down = weights.linear_stack([tuple(parts[-1:]) for parts in experts], config.biased, held)
    *gate_up_parts, down_part = (
        part._replace(in_stack=(held.start, len(held)))
        for part in _expert_slices(builder, moe_module(index), builder.config.layout.expert_names)
    )
    return weights.adaptable(gate_up, *gate_up_parts), weights.adaptable(down, down_part)


def _expert_slices(builder: LayerBuilder, prefix: str, names: MlpNames) -> list[WeightSlice]:
    config = builder.config.experts
    assert config is not None
    width = config.latent_size or builder.config.hidden_size
    return builder.mlp_slices(prefix, width, config.size, names)


def _stored_slices(builder: LayerBuilder, prefix: str, expert: int) -> list[WeightSlice]:
    """Returns this rank's slices of one expert's projections.

    A checkpoint stores either separate matrices for each expert, or two stacks for all of them.
    """
    config, transposed = builder.config.experts, builder.config.layout.transposed_stacks
    assert config is not None
    names = builder.config.layout.expert_names
    if not (transposed or builder.weights.has_matrix(f"{prefix}.down_proj")):
        return _expert_slices(builder, f"{prefix}.{expert}", names)
    if names.gate:
        names = MlpNames("gate_up_proj", "gate_up_proj")
    parts = _expert_slices(builder, prefix, names)
    if transposed:  # The channels alternate between the gate and the up projection.
        local = builder.mlp_span(config.size)
        for half in (0, 1):
            channels = slice(2 * local.start + half, 2 * local.stop, 2)
            parts[half] = parts[half]._replace(out_channels=channels)
    elif f"{prefix}.down_proj" in builder.weights.checkpoint:
        # Qwen3-VL is published with transposed stacks, which only their shape gives away.
        stored = builder.weights.checkpoint.header(f"{prefix}.down_proj").shape[1:]
        transposed = stored != parts[-1].shape and stored == parts[-1].shape[::-1]
    return [part._replace(in_stack=(expert, config.count), transposed=transposed) for part in parts]
