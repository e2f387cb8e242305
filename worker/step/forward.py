"""Runs a model's forward pass for one step.

The runner has one `ForwardPass` for the model, and a draft model has another. The host passes in
only a token count. Every other input is read from the arena, the device buffer that holds the
requests' state and the step's inputs, so the pass can be captured in CUDA graphs.
"""

from dataclasses import replace
from functools import partial
from typing import Literal

import torch

from headrace.checkpoint.model_config import Attention, HeadConfig
from headrace.config.server_config import ServerConfig
from headrace.kernels import reference
from headrace.kernels.state import (
    FP8,
    Batch,
    LoraWeights,
    RowAdapters,
    RowState,
    SlotOrder,
)
from headrace.worker.models.model import ForwardContext, LastTokens, Model
from headrace.worker.models.rope import rope_table
from headrace.worker.state.arena import PictureInputs
from headrace.worker.state.kv_cache import KvCache, StatePool, layer_cache
from headrace.worker.step.graphs import BucketedGraphs
from headrace.worker.step.last_tokens import last_token_batch, scatter_last_tokens

# A step is trimmed if its tokens are at least this many times `--max-num-seqs`.
_TOKENS_PER_SLOT_TO_TRIM = 4
# At those sizes only prompt logprobs need an untrimmed graph, so there is one per this many tokens.
_UNTRIMMED_SIZE_STEP = 1024

_StepKind = Literal["decode", "prefill", "trimmed"]
"""A step has only decodes, or prefills too. `last_tokens.py` describes a trimmed prefill step."""


class ForwardPass:
    """Holds a model, its KV cache, its recurrent state and the graphs of its forward pass."""

    def __init__(
        self,
        model: Model,
        config: ServerConfig,
        rows: RowState,
        order: SlotOrder,
        decode_sizes: list[int],
        prefill_sizes: list[int],
        adapters: LoraWeights | None = None,
        head: HeadConfig | None = None,
        draft_slots: int = 0,
        pictures: PictureInputs | None = None,
    ) -> None:
        """Sets up the pass, with a placeholder KV cache that start-up later replaces.

        `decode_sizes` lists the token counts for which graphs of decode-only steps are captured.
        `prefill_sizes` does the same for steps that include a prefill. The pass also keeps the
        hidden states that a draft `head` reads. Recurrent layers get room for the drafts of a step
        of up to `draft_slots` tokens. A model with a vision tower needs `pictures`.
        """
        self.model = model
        self._rows, self._order, self._adapters = rows, order, adapters
        kv_dtype = model.dtype if config.kv_cache_dtype == "auto" else FP8
        self._groups = model.config.groups
        self._vision, self._pictures = model.config.vision, pictures
        shape = max(decode_sizes + prefill_sizes), model.config.hidden_size
        # With three-axis positions, `spans.py` needs a spare entry for each token of a step.
        spare = shape[0] if self._vision and self._vision.mrope_section else 0
        positions = rows.tokens.shape[1] + spare
        self.cos_sin = {
            group: rope_table(group.rope, group.rope_dim, positions, model.device)
            for group in self._groups
        }
        self.states = StatePool(model.config, model.device, draft_slots)
        self.cache = KvCache(model.config, model.device, kv_dtype)
        self.hidden = torch.zeros(shape, dtype=model.dtype, device=model.device)
        """This holds the spans' embeddings before a pass, and the final hidden states after it."""
        self.deepstack = self.hidden.new_zeros(
            self._vision.deepstack if self._vision else 0, *shape
        )
        self._taps = head.taps if head else ()
        self.features = self.hidden
        """After a pass, this holds what a draft head reads: its taps, or else `hidden` itself."""
        if self._taps:
            self.features = self.hidden.new_zeros(shape[0], len(self._taps) * shape[1])

        # Graphs with and without LoRA round differently. In deterministic mode a request's result
        # must not depend on whether another request has an adapter, so every step runs the graphs
        # with LoRA.
        self._always_lora = adapters is not None and config.deterministic
        lora_modes = [False]
        if adapters:
            lora_modes = [True] if self._always_lora else [True, False]

        self._trim_from = _TOKENS_PER_SLOT_TO_TRIM * len(order.rows)
        if config.deterministic or not _can_trim(model, head):
            self._trim_from = max(prefill_sizes) + 1
        sizes_by_kind = _graph_sizes(decode_sizes, prefill_sizes, self._trim_from)
        self.graphs = {
            (kind, lora): BucketedGraphs(partial(self._forward, kind, lora), sizes)
            for kind, sizes in sizes_by_kind.items()
            for lora in lora_modes
            if sizes
        }
        """The graphs are keyed by the kind of step and by whether it applies LoRA."""

    def run(
        self, tokens: int, prefills: bool = False, lora: bool = False, all_tokens: bool = False
    ) -> None:
        """Launches the pass for a step of `tokens` tokens, which may have prefills and adapters.

        Unless `all_tokens` is set, only each slot's last token is sure to get its hidden state.
        """
        kind: _StepKind = "decode"
        if prefills:
            kind = "prefill" if all_tokens or tokens < self._trim_from else "trimmed"
        self.graphs[kind, lora or self._always_lora].run(tokens)

    def _forward(self, kind: _StepKind, lora: bool, tokens: int) -> None:
        """Gathers the batch and runs the model."""
        batch = self.model.ops.prepare_inputs(self._rows, self._order, tokens, kind != "decode")
        if self._vision and self._pictures and self._vision.mrope_section:
            batch = replace(batch, rope_offsets=self._pictures.rope_offsets[:tokens])
        ctx = self._plan(batch, lora)
        if batch.has_prefills:
            ctx = replace(ctx, deepstack=tuple(self.deepstack[:, :tokens]))
        if self._taps:
            columns = self.features[:tokens].chunk(len(self._taps), 1)
            ctx = replace(ctx, taps=tuple(zip(self._taps, columns, strict=True)))
        if kind == "trimmed":
            decodes, indices = last_token_batch(batch)
            ctx = replace(ctx, last_tokens=LastTokens(indices, self._plan(decodes, lora)))
        self.model.forward(ctx, self.hidden[:tokens])
        if ctx.last_tokens:
            scatter_last_tokens(self.hidden, ctx.last_tokens.indices)

    def _batch_for(self, group: Attention, batch: Batch) -> Batch:
        """Returns the batch with its lookahead, if pictures attend both ways in this group."""
        two_way = self._vision.two_way if self._vision and batch.has_prefills else None
        if self._pictures and (two_way == "all" or (two_way == "sliding" and group.window)):
            return replace(batch, lookahead=self._pictures.lookahead[: len(batch.positions)])
        return batch

    def _plan(self, batch: Batch, lora: bool) -> ForwardContext:
        """Plans the ops that all layers share."""
        model, ops, rows = self.model, self.model.ops, self._rows
        apply_lora = adapters = expert_lora = None
        if lora and self._adapters:
            apply_lora = ops.plan_lora(batch, rows.lora_index, self._adapters)
            adapters = RowAdapters(rows.lora_index, self._adapters)
            expert_lora = adapters if self._adapters.on_experts else None
        block_tables = dict(zip(self._groups, rows.block_tables, strict=True))
        attend = {
            group: ops.plan_attention(
                self._batch_for(group, batch),
                table,
                group.window,
                group.heads,
                layer_cache(group, pool[0]),
                group.score_cap,
            )
            for (group, table), pool in zip(block_tables.items(), self.cache.pools, strict=True)
        }
        experts = model.config.experts
        moe = ops.plan_experts(batch, experts.count, expert_lora) if experts else None
        delta_net = ops.plan_delta(batch, model.dtype) if model.config.delta else None
        return ForwardContext(
            ops=ops,
            batch=batch,
            block_tables=block_tables,
            cos_sin=self.cos_sin,
            attend=attend,
            cache=self.cache,
            states=self.states,
            apply_lora=apply_lora,
            moe=moe,
            delta_net=delta_net,
            router_lora=apply_lora if expert_lora else None,
            adapters=adapters,
        )


def _graph_sizes(
    decode_sizes: list[int], prefill_sizes: list[int], trim_from: int
) -> dict[_StepKind, list[int]]:
    """Returns the token counts at which each kind of step gets a graph."""
    trimmed = [size for size in prefill_sizes if size >= trim_from]
    # Steps just below the threshold are padded to the first of these, so it needs both graphs.
    only_trimmed = [size for size in trimmed[1:-1] if size % _UNTRIMMED_SIZE_STEP]
    untrimmed = [size for size in prefill_sizes if size not in only_trimmed]
    return {"prefill": untrimmed, "trimmed": trimmed, "decode": decode_sizes}


def _can_trim(model: Model, head: HeadConfig | None) -> bool:
    """Returns whether the model's last layer can run on a part of the batch.

    A recurrent layer must see every token. The CPU kernels' replay cannot hold the torch ops that
    select the tokens. A draft head may read every token's output of the last layer.
    """
    config = model.config
    if head and (not head.taps or len(config.layers) in head.taps):
        return False
    if config.vision and config.vision.deepstack >= len(config.layers):
        return False
    runs_torch_ops = model.device.type == "cuda" or model.ops is reference
    return config.native and config.layers[-1].attention is not None and runs_torch_ops
