"""The Llama-style decoder, which with a few switches is also Mistral, Qwen2 and Qwen3."""

import torch
from torch import Tensor

from headrace.kernels.interface import Adapt
from headrace.kernels.state import Batch, Linear, Norm
from headrace.model_config import ModelConfig
from headrace.worker.kv_cache import KvCache
from headrace.worker.models.rope import rope_table
from headrace.worker.ranks import Ranks
from headrace.worker.weights import Weights


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, prefix: str) -> None:
        def norm(name: str, width: int) -> Norm:
            return Norm(weights.vector(f"{prefix}.{name}.weight", width), config.norm_eps)

        def linear(block: str, inputs: int, biased: bool, **outputs: int) -> Linear:
            heights = {f"{prefix}.{block}.{name}_proj": n for name, n in outputs.items()}
            return weights.linear(heights, inputs, biased, gated="gate" in outputs)

        hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
        q, kv = config.heads * head, config.kv_heads * head
        self.attention_norm = norm("input_layernorm", hidden)
        self.qkv = linear("self_attn", hidden, config.qkv_bias, q=q, k=kv, v=kv)
        self.qk_norms = None
        if config.qk_norm:
            self.qk_norms = norm("self_attn.q_norm", head), norm("self_attn.k_norm", head)
        self.output = linear("self_attn", q, config.output_bias, o=hidden)
        self.mlp_norm = norm("post_attention_layernorm", hidden)
        self.gate_up = linear("mlp", hidden, config.mlp_bias, gate=inner, up=inner)
        self.down = linear("mlp", inner, config.mlp_bias, down=hidden)


class Decoder:
    def __init__(
        self,
        weights: Weights,
        max_length: int,
        vocab: int | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """`vocab` is the width of the logits, if it must be another model's."""
        self.share, self.ops, self.ranks = weights.share, weights.ops, ranks
        self.config, config = self.share.local, self.share.model
        self.device, self.dtype, self.modules = weights.device, weights.dtype, weights.modules
        stored, hidden = config.vocab_size, config.hidden_size
        self._vocab = vocab or stored
        self._tokens = self.share.tokens(self._vocab)
        # A tied checkpoint may store the table under either name. If it stores both, each is used.
        names = ["model.embed_tokens", "lm_head"]
        if config.tied_embeddings:
            names = [name for name in names if f"{name}.weight" in weights] or names[:1]
        tables = [weights.table(name, stored, self._tokens, hidden) for name in names]
        self.embedding, self.head = tables[0], tables[-1]
        self.layers = [
            Layer(config, weights, f"model.layers.{index}") for index in range(len(config.windows))
        ]
        self.norm = Norm(weights.vector("model.norm.weight", hidden), config.norm_eps)
        self.cos_sin = rope_table(config.rope, config.head_dim, max_length, self.device)

    def forward(
        self,
        batch: Batch,
        tables: tuple[Tensor, ...],
        cache: KvCache,
        hidden: Tensor,
        adapt: Adapt | None,
    ) -> None:
        """`hidden` [tokens, hidden_size] brings any prompt embeddings, and takes the result."""
        ops = self.ops
        attend = [
            ops.plan_attention(batch, table, group.window, self.config.heads, cache.layers[0])
            for table, group in zip(tables, cache.groups, strict=True)
        ]
        self._embed(batch.token_ids, hidden)
        x, residual = torch.zeros_like(hidden), hidden
        for layer, kv, group in zip(self.layers, cache.layers, cache.layer_groups, strict=True):
            x, residual = ops.norm_linear(x, residual, layer.attention_norm, layer.qkv, adapt)
            x = ops.rope_and_store(x, layer.qk_norms, self.cos_sin, batch, tables[group], kv)
            x = attend[group](x, kv)
            x = self._sum(ops.linear(x, layer.output, adapt))
            x, residual = ops.norm_gated_linear(x, residual, layer.mlp_norm, layer.gate_up, adapt)
            x = self._sum(ops.linear(x, layer.down, adapt))
        ops.add_rms_norm(x, residual, self.norm, out=hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        ours = self.ops.logits(hidden, self.head)
        if self.ranks is None:
            return ours
        return self.ranks.gather(ours).transpose(0, 1).flatten(1)[:, : self._vocab].contiguous()

    def _embed(self, token_ids: Tensor, hidden: Tensor) -> None:
        if self.ranks is None:
            return self.ops.embed(token_ids, self.embedding, hidden)
        # Each line comes from one rank, and given embeddings from the first.
        hidden.masked_fill_(((token_ids >= 0) | (self.ranks.rank > 0))[:, None], 0)
        ours = (token_ids >= self._tokens.start) & (token_ids < self._tokens.stop)
        self.ops.embed(
            torch.where(ours, token_ids - self._tokens.start, -1), self.embedding, hidden
        )
        hidden.copy_(self._sum(hidden))

    def _sum(self, x: Tensor) -> Tensor:
        return x if self.ranks is None else self.ranks.sum(x, self.dtype)
