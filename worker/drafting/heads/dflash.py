"""Runs a DFlash head, which makes all of a request's drafts in one pass.

The pass takes a block: the request's newest token, called the anchor, and a mask token for each
draft. Every layer attends over the block, and over keys and values that it has projected from the
target's hidden states. A block's own keys and values go to the positions that the target is about
to compute, so that step's `extend` overwrites them before any other block can read them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.config.server_config import ServerConfig
from headrace.kernels.state import Batch, LayerCache
from headrace.worker.drafting.heads.drafter import HeadDrafter
from headrace.worker.drafting.heads.head import DraftHead, TargetTables
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from headrace.worker.models.attention import SelfAttention
from headrace.worker.models.layers import LayerBuilder, Mlp, ResidualStream
from headrace.worker.models.model import ForwardContext
from headrace.worker.state.arena import Arena
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.layout import Layout
from headrace.worker.state.staging import Staging
from headrace.worker.step.forward import ForwardPass
from headrace.worker.step.graphs import BucketedGraphs, bucket_sizes


class DFlashHead(DraftHead):
    """The head has no states. All that it knows of a request is in its KV cache.

    keys, values = kv_proj(norm(fc(features)))  # for each layer, at the target's positions
    logits = lm_head(norm(layers(embedding(block))))
    """

    def __init__(self, weights: Weights, target: TargetTables) -> None:
        super().__init__(weights, target)
        self.state_size = 0
        builder, config = LayerBuilder(weights, None), self.config
        hidden, features = config.hidden_size, len(self.settings.taps) * target.config.hidden_size
        self._fc = weights.linear(WeightSlice("fc", (hidden, features)))
        self._hidden_norm = weights.norm("hidden_norm", hidden)
        self._layers = [
            (SelfAttention(builder, index), Mlp(builder, index))
            for index in range(len(config.layers))
        ]
        self._norm = weights.norm("model.norm", hidden)

        # `extend` runs on every token of every step. With a second copy of all the layers' key and
        # value projections, it takes one matmul and computes no queries.
        kv_shape = config.groups[0].kv_heads * config.groups[0].head_dim, hidden
        kv_slices = [
            WeightSlice(f"model.layers.{index}.self_attn.{name}", kv_shape)
            for index in range(len(config.layers))
            for name in ("k_proj", "v_proj")
        ]
        self._kv_proj = weights.linear(*kv_slices, biased=config.qkv_bias)

    def extend(self, ctx: ForwardContext, features: Tensor) -> None:
        x = self.project(features, self._fc)
        kv, _ = self.ops.norm_linear(x, None, self._hidden_norm, self._kv_proj)
        for (attention, _), own in zip(self._layers, kv.chunk(len(self._layers), 1), strict=True):
            attention.rope_and_store(ctx, own)

    def step(self, ctx: ForwardContext, states: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the head on a whole block of each request."""
        stream = ResidualStream(self.embed(ctx.batch.token_ids, self.config.embedding_scale))
        for attention, mlp in self._layers:
            attention(ctx, stream)
            mlp(ctx, stream)
        hidden, _ = self.ops.normed_sum(stream.x, stream.residual, self._norm)
        return hidden, states


class DFlashDrafter(HeadDrafter):
    """The `Drafter` for DFlash. Each token of a block is a decode slot, and has a sample.

    A decode attends to all that comes before its position. So a layer whose blocks are not causal
    plans its attention as if each of a block's tokens were at the block's last position.
    """

    def __init__(
        self,
        head: DraftHead,
        config: ServerConfig,
        target: ForwardPass,
        arena: Arena,
        capacity: Capacity,
    ) -> None:
        super().__init__(head, config, target, arena, capacity)
        self.drafting = BucketedGraphs(
            self._pass, bucket_sizes(1, capacity.drafting_tokens, step=16)
        )
        self.graphs = [self.extending, self.drafting]
        self._anchor_slots = 0 if head.settings.sample_from_anchor else 1  # Those with no draft.
        self._mask_tokens = torch.full_like(arena.order.rows, head.settings.mask_token_id)
        # At depth 1, a slot's position is its row's `kv_length`, which `_draft` sets.
        self._last_order = replace(arena.order, depths=torch.ones_like(arena.order.rows))

    def seconds(self, rows: int, depth: int) -> float:
        tokens = rows * (self._anchor_slots + depth)
        return self.pass_seconds[min(tokens, len(self.pass_seconds) - 1)]

    def context(self, batch: Batch, attends: bool = True) -> ForwardContext:
        ops, ctx = self.head.ops, super().context(batch, attends=False)
        if not attends:
            return ctx
        at_last = ops.prepare_inputs(self.rows, self._last_order, len(batch.positions), False)
        attend = {}
        for (group, table), pool in zip(ctx.block_tables.items(), self.cache.pools, strict=True):
            attend[group] = ops.plan_attention(
                batch if group.causal else at_last, table, group.window, group.heads,
                LayerCache(*pool[0]),
            )  # fmt: skip
        return replace(ctx, attend=attend)

    def _draft(self, counts: dict[int, int], staging: Staging) -> None:
        """Writes `counts[row]` drafts into each row, all in one pass."""
        depths: list[int] = []
        rows, sample_rows, sample_depths = [], [], []
        for row, count in counts.items():
            size = self._anchor_slots + count
            rows += [row] * size
            depths += range(1, size + 1)  # A depth of zero would advance the target's length.
            sample_rows += [0] * self._anchor_slots + [row] * count  # Row 0 is for padding.
            sample_depths += [0] * self._anchor_slots + list(range(count))
            staging.write(self.rows.kv_length, row, size - 1)
        slots = len(rows)
        layout = Layout(
            rows, [1] * slots, slots, sample_rows, range(slots), (), depths, sample_depths
        )
        self.upload(layout, staging)
        self.rows.kv_length.add_(self.arena.rows.kv_length)  # That is each block's last position.
        self.drafting.run(slots)

    def _pass(self, count: int) -> None:
        """Runs the blocks that fill the first `count` slots, and replaces their masks by drafts."""
        ops, samples = self.head.ops, self.arena.samples.first(count)
        assert samples.depths is not None
        masks = self._mask_tokens[:count]
        ops.store_drafts(masks, self.sampling_rows, samples.rows, samples.depths)
        batch = ops.prepare_inputs(self.arena.rows, self.arena.order, count, False)
        hidden, _ = self.head.step(self.context(batch), self.states)
        self.sampler.sample_drafts(hidden, count)
