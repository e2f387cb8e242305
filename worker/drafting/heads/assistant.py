"""Runs Gemma 4's assistant, a head that has no KV cache of its own and reads its target's.

Every draft of a step is made at the position of the request's newest token, and attends to the
tokens before that one. Only the token and the state change from one draft to the next.

Under tensor parallelism the layers are split as the target's are. Every rank has all of the other
weights, and so samples the same drafts.
"""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.config.server_config import ServerConfig
from headrace.kernels.state import Batch
from headrace.worker.drafting.heads.drafter import HeadDrafter
from headrace.worker.drafting.heads.head import DraftHead, TargetTables
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from headrace.worker.models.decoder import table_slices
from headrace.worker.models.gemma import GemmaLayers
from headrace.worker.models.layers import LayerBuilder, ResidualStream
from headrace.worker.models.model import ForwardContext
from headrace.worker.state.arena import Arena
from headrace.worker.state.capacity import Capacity
from headrace.worker.step.forward import ForwardPass


class AssistantHead(DraftHead):
    """The state for the first draft is the target's final hidden state.

    h = norm(layers(pre_projection([target's embedding, state])))
    logits = lm_head(h)
    state = post_projection(h)
    """

    def __init__(self, weights: Weights, target: TargetTables) -> None:
        super().__init__(weights, target)
        hidden, self.state_size = self.config.hidden_size, target.config.hidden_size
        self._target = target.decoder
        self._pre_projection = weights.linear(
            WeightSlice("pre_projection", (hidden, 2 * self.state_size))
        )
        self._layers = GemmaLayers(LayerBuilder(weights, self._target.ranks))
        self._norm = weights.norm("model.norm", hidden)
        self._post_projection = weights.linear(
            WeightSlice("post_projection", (self.state_size, hidden))
        )

    def load_tables(self, weights: Weights, target: TargetTables) -> None:
        """The assistant's own embedding serves only as its LM head."""
        *unused, table = table_slices(weights, slice(self.config.vocab_size))
        self._lm_head = weights.lm_head(table, self.config.vocab_size)
        # `masked_embedding` shortlists the tokens to score, to save time. Here all are scored.
        for module in ("masked_embedding", *(each.module for each in unused)):
            weights.checkpoint.ignore(module)

    def extend(self, ctx: ForwardContext, features: Tensor) -> Tensor:
        return features

    def step(self, ctx: ForwardContext, states: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.empty(*states.shape)
        self._target.embed(ctx.batch.token_ids, embeddings)
        stream = ResidualStream(self.project(self.concat(embeddings, states), self._pre_projection))
        self._layers(ctx, stream)
        hidden, _ = self.ops.normed_sum(stream.x, stream.residual, self._norm)
        return hidden, self.project(hidden, self._post_projection)


class AssistantDrafter(HeadDrafter):
    """The `Drafter` for an assistant, whose passes attend over the target's KV cache."""

    def __init__(
        self,
        head: DraftHead,
        config: ServerConfig,
        target: ForwardPass,
        arena: Arena,
        capacity: Capacity,
    ) -> None:
        super().__init__(head, config, target, arena, capacity)
        # A pass has the last position that it attends to, but its queries rotate as the next one.
        self.cos_sin = {group: table[1:] for group, table in self.cos_sin.items()}
        # This depth puts a slot on the target's last computed position, and advances nothing.
        self._fixed_order = replace(arena.order, depths=torch.full_like(arena.order.rows, -1))
        self._kv_layers = {
            layer.attention: layer.kv_from
            for layer in head.config.layers
            if layer.attention and layer.kv_from is not None
        }

    def context(self, batch: Batch, attends: bool = True) -> ForwardContext:
        if not attends:
            return super().context(batch, attends)
        ops, cache, target = self.head.ops, self.target.cache, self.target.model.config
        fixed = ops.prepare_inputs(
            self.sampling_rows, self._fixed_order, len(batch.positions), False
        )
        batch = replace(fixed, token_ids=batch.token_ids)
        by_group = dict(zip(target.groups, self.rows.block_tables, strict=True))
        tables, attend = {}, {}
        for group, index in self._kv_layers.items():
            source = target.layers[index].attention
            assert source is not None
            tables[group] = by_group[source]
            attend[group] = ops.plan_attention(
                batch, tables[group], group.window, group.heads, cache.layers[index]
            )
        ctx = super().context(batch, attends=False)
        return replace(ctx, block_tables=tables, attend=attend, cache=cache)
