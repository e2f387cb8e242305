"""Defines the encoders: BERT, of which RoBERTa differs only in its positions, and ModernBERT."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.checkpoint.pooling.config import EncoderConfig
from headrace.kernels.interface import Ops, TwoWayFn
from headrace.kernels.state import Batch, LayerNorm, Linear
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights

# The heads of masked language modelling, and two buffers that older checkpoints have saved.
_UNUSED = re.compile(r"(cls|lm_head|decoder)\..*|embeddings\.(position|token_type)_ids")


def encoder_name(name: str) -> str | None:
    """Returns a tensor's name in the checkpoint of a bare encoder, or None if nothing uses it."""
    name = re.sub(r"^(bert|roberta|model)\.", "", name)
    name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    return None if _UNUSED.fullmatch(name) else name


@dataclass(frozen=True)
class EncoderContext:
    """The batch and the planned ops that all layers of one pass share."""

    ops: Ops
    batch: Batch
    position_ids: Tensor
    """These index the table of position embeddings. RoBERTa's differ from `batch.positions`."""
    token_types: Tensor
    attend: TwoWayFn
    cos_sin: dict[float, Tensor]
    """This has a RoPE table for each `rope_theta`."""
    no_blocks: Tensor
    """This is a block table of zeros, which `rope_and_store` takes even without a cache."""


def layer_norm(weights: Weights, module: str, size: int, biased: bool = True) -> LayerNorm:
    """Allocates a LayerNorm. One that is not `biased` gets a bias of zeros."""
    weight = weights.float32(f"{module}.weight", (size,))
    bias = weights.float32(f"{module}.bias", (size,)) if biased else torch.zeros_like(weight)
    return LayerNorm(weight, bias, weights.config.norm_eps, weights.dtype)


def _table(weights: Weights, module: str, entries: int) -> Tensor:
    part = WeightSlice(f"embeddings.{module}", (entries, weights.config.hidden_size))
    return weights.plain_linear(part).weight


@dataclass(frozen=True)
class _Layer:
    """The weights of one layer."""

    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear


class Bert:
    """The embeddings are those of the token, its type and its position, normed. Then each layer:

    h = norm(h + output(attention(qkv(h))))
    h = norm(h + down(gelu(up(h))))
    """

    def __init__(self, weights: Weights, encoder: EncoderConfig) -> None:
        size, inner = weights.config.hidden_size, encoder.intermediate_size
        self._heads = encoder.heads
        self._tokens = _table(weights, "word_embeddings", weights.config.vocab_size)
        self._types = _table(weights, "token_type_embeddings", encoder.token_types)
        self._positions = _table(weights, "position_embeddings", encoder.positions)
        self._norm = layer_norm(weights, "embeddings.LayerNorm", size)

        def layer(prefix: str) -> _Layer:
            def linear(shape: tuple[int, int], *modules: str) -> Linear:
                parts = (WeightSlice(f"{prefix}.{module}", shape) for module in modules)
                return weights.linear(*parts, biased=True)

            qkv = (f"attention.self.{name}" for name in ("query", "key", "value"))
            return _Layer(
                attention_norm=layer_norm(weights, f"{prefix}.attention.output.LayerNorm", size),
                qkv=linear((size, size), *qkv),
                output=linear((size, size), "attention.output.dense"),
                mlp_norm=layer_norm(weights, f"{prefix}.output.LayerNorm", size),
                up=linear((inner, size), "intermediate.dense"),
                down=linear((size, inner), "output.dense"),
            )

        self._layers = [layer(f"encoder.layer.{index}") for index in range(len(encoder.layers))]

    def __call__(self, ctx: EncoderContext) -> Tensor:
        """Returns the final hidden states."""
        ops = ctx.ops
        x = ops.select(self._tokens, ctx.batch.token_ids)
        x = ops.add(x, ops.select(self._types, ctx.token_types))
        x, h = ops.add_layer_norm(x, ops.select(self._positions, ctx.position_ids), self._norm)
        for layer in self._layers:
            x = ops.activated_linear(x, layer.qkv, "identity")
            q, k, v = x.unflatten(1, (3, self._heads, -1)).unbind(1)
            x = ctx.attend(q, k, v, None)
            del q, k, v  # Their memory can then serve the MLP.
            x, h = ops.add_layer_norm(ops.linear(x, layer.output), h, layer.attention_norm)
            x = ops.activated_linear(x, layer.up, "gelu")
            x, h = ops.add_layer_norm(ops.linear(x, layer.down), h, layer.mlp_norm)
        return h


class ModernBert:
    """The tokens' embeddings are normed, and so are the final states. In between, each layer:

    h += output(attention(rope(qkv(norm(h)))))  # The first layer has no norm here.
    h += down(geglu(up(norm(h))))
    """

    def __init__(self, weights: Weights, encoder: EncoderConfig) -> None:
        config = weights.config
        size, inner = config.hidden_size, encoder.intermediate_size
        self._heads, self._attentions = encoder.heads, encoder.layers
        self._tokens = _table(weights, "tok_embeddings", config.vocab_size)

        def norm(module: str) -> LayerNorm:
            return layer_norm(weights, module, size, encoder.norm_bias)

        def layer(index: int) -> _Layer:
            def linear(shape: tuple[int, int], module: str, biased: bool) -> Linear:
                return weights.linear(WeightSlice(f"layers.{index}.{module}", shape), biased=biased)

            return _Layer(
                attention_norm=norm(f"layers.{index}.attn_norm" if index else "embeddings.norm"),
                qkv=linear((3 * size, size), "attn.Wqkv", config.qkv_bias),
                output=linear((size, size), "attn.Wo", config.output_bias),
                mlp_norm=norm(f"layers.{index}.mlp_norm"),
                up=linear((2 * inner, size), "mlp.Wi", config.mlp_bias),
                down=linear((size, inner), "mlp.Wo", config.mlp_bias),
            )

        self._layers = list(map(layer, range(len(encoder.layers))))
        self._final_norm = norm("final_norm")

    def __call__(self, ctx: EncoderContext) -> Tensor:
        """Returns the final hidden states."""
        ops, heads = ctx.ops, self._heads
        x, h = ops.select(self._tokens, ctx.batch.token_ids), None
        for layer, attention in zip(self._layers, self._attentions, strict=True):
            x, h = ops.add_layer_norm(x, h, layer.attention_norm, keep_sum=h is not None)
            x = ops.activated_linear(x, layer.qkv, "identity")
            qk, v = x.tensor_split([2 * h.shape[1]], dim=1)
            assert attention.rope_theta is not None
            cos_sin = ctx.cos_sin[attention.rope_theta]
            qk = ops.rope_and_store(qk, None, cos_sin, ctx.batch, ctx.no_blocks, None)
            x = ctx.attend(
                qk[:, :heads], qk[:, heads:], v.unflatten(1, (heads, -1)), attention.reach
            )
            del qk, v  # Their memory can then serve the MLP.
            x, h = ops.add_layer_norm(ops.linear(x, layer.output), h, layer.mlp_norm, keep_sum=True)
            x = ops.linear(ops.activated_linear(x, layer.up, "geglu"), layer.down)
        return ops.add_layer_norm(x, h, self._final_norm)[1]
