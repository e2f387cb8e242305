"""Runs a natively supported model: the embedding, the family's layers, the final norm, the LM head.

Under tensor parallelism the embedding and the LM head are split by vocabulary, so the ranks sum
their embeddings and gather their logits. Every rank ends with the same hidden states and logits.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from headrace.worker.models.gemma import GemmaLayers
from headrace.worker.models.layers import LayerBuilder, ResidualStream
from headrace.worker.models.llama import LlamaLayers
from headrace.worker.models.model import ForwardContext
from headrace.worker.ranks import Ranks


class Decoder:
    """The `Model` of every family that Headrace implements itself."""

    def __init__(
        self,
        weights: Weights,
        vocab_size: int | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """A draft model passes its target's `vocab_size`, so that their logits have one shape."""
        config = weights.config
        self.config, self.ops, self.ranks = weights.shard.local, weights.ops, ranks
        self.device, self.dtype, self.modules = weights.device, weights.dtype, weights.modules
        self._vocab_size = vocab_size or config.vocab_size
        self._local_vocab = weights.shard.tokens(self._vocab_size)

        table, *head = table_slices(weights, slice(self._local_vocab.start, self._local_vocab.stop))
        self.embed_tokens = self.lm_head = weights.embedding(table, len(self._local_vocab))
        if head and not config.pooling:
            self.lm_head = weights.lm_head(head[0], len(self._local_vocab))
        # The scale is rounded to the model's dtype, as transformers rounds it.
        self._embedding_scale = torch.tensor(config.embedding_scale).to(self.dtype).item()

        builder = LayerBuilder(weights, ranks)
        self._all_reduce = builder.all_reduce
        family = GemmaLayers if config.output_norms else LlamaLayers
        self.layers: Callable[[ForwardContext, ResidualStream], None] = family(builder)
        self.norm = builder.stream_norm("model.norm", config.logit_scale)
        self._input_scale, self._residual_scale = (
            None if scale == 1 else torch.full((1,), scale, device=self.device)
            for scale in (config.input_scale / config.residual_scale, config.residual_scale)
        )

    def forward(self, ctx: ForwardContext, hidden: Tensor) -> None:
        self.embed(ctx.batch.token_ids, hidden)
        if self._input_scale is not None:
            self.ops.copy_sum(hidden, None, hidden, self._input_scale)
        stream = ResidualStream(hidden, scale=self._residual_scale)
        stream.tap(ctx, 0)
        self.layers(ctx, stream)
        stream.tap(ctx, len(self.config.layers))
        if ctx.last_tokens:
            hidden = hidden[: len(ctx.last_tokens.indices)]
        self.ops.add_rms_norm(stream.x, stream.residual, self.norm, out=hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.ops.logits(hidden, self.lm_head)
        if self.config.logit_cap:
            self.ops.cap_logits(logits, self.config.logit_cap)
        if self.ranks is None:
            return logits
        # From [ranks, tokens, local vocab] to [tokens, vocab], without the last rank's padding.
        vocab = slice(self._vocab_size)
        return self.ranks.all_gather(logits).transpose(0, 1).flatten(1)[:, vocab].contiguous()

    def embed(self, token_ids: Tensor, hidden: Tensor) -> None:
        """Writes each token's embedding into `hidden`, keeping the prompt embeddings (id -1)."""
        if self.ranks is None:
            self.ops.embed(token_ids, self.embed_tokens, hidden, self._embedding_scale)
            return
        # Exactly one rank contributes each token to the sum: the rank whose vocabulary holds the
        # id, or rank 0 for a prompt embedding. The others contribute zeros.
        hidden.masked_fill_(((token_ids >= 0) | (self.ranks.rank > 0))[:, None], 0)
        is_local = (token_ids >= self._local_vocab.start) & (token_ids < self._local_vocab.stop)
        local_ids = torch.where(is_local, token_ids - self._local_vocab.start, -1)
        self.ops.embed(local_ids, self.embed_tokens, hidden, self._embedding_scale)
        hidden.copy_(self._all_reduce(hidden))


def table_slices(weights: Weights, token_ids: slice) -> list[WeightSlice]:
    """Returns these tokens' part of the embedding, and then of the LM head if that is separate."""
    config = weights.config
    # A tied checkpoint may store the table under either name. If it stores both, each is used.
    names = ["model.embed_tokens", "lm_head"]
    if config.tied_embeddings:
        names = [name for name in names if weights.has_matrix(name)] or names[:1]
    return [WeightSlice(name, (config.vocab_size, config.hidden_size), token_ids) for name in names]
