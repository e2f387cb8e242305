"""Defines the interface between the step loop and a model.

The step loop sees every model as a `Model`, and hands its layers a `ForwardContext`. A model holds
weights only: everything that belongs to a request reaches it through the context.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from headrace.checkpoint.model_config import Attention, ModelConfig
from headrace.kernels.interface import AttentionFn, DeltaNetFn, LoraFn, MoeFn, Ops
from headrace.kernels.state import Batch, RowAdapters
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.ranks import Ranks
from headrace.worker.state.kv_cache import KvCache, StatePool


@dataclass(frozen=True)
class ForwardContext:
    """The batch, the caches and the planned ops that all layers of one forward pass share.

    The dictionaries have an entry for each cache group, keyed by the group's attention settings.
    """

    ops: Ops
    batch: Batch
    block_tables: dict[Attention, Tensor]
    cos_sin: dict[Attention, Tensor]
    attend: dict[Attention, AttentionFn]
    cache: KvCache
    states: StatePool
    apply_lora: LoraFn | None
    """None if the pass runs without LoRA."""
    moe: MoeFn | None
    """None if the model has no experts."""
    delta_net: DeltaNetFn | None
    """None if the model has no Gated DeltaNet or Mamba-2 layers."""
    last_tokens: "LastTokens | None" = None
    """None unless the step is trimmed; see `worker/step/last_tokens.py`."""
    taps: tuple[tuple[int, Tensor], ...] = ()
    """A draft head reads these layers' inputs, which the pass copies to the tensors beside them."""
    router_lora: LoraFn | None = None
    """`apply_lora` if adapters may change the experts and their routers, or else None."""
    deepstack: tuple[Tensor, ...] = ()
    """The j-th is added to the hidden state after layer j. It is zero except at image tokens."""
    adapters: RowAdapters | None = None
    """The adapters that `apply_lora` applies, for the ops that apply them by themselves."""


@dataclass(frozen=True)
class LastTokens:
    """Each slot's last token. In a trimmed step, only these go through the whole last layer."""

    indices: Tensor
    """Where they are in the step's batch, [slots]."""
    ctx: ForwardContext
    """The context of a batch that holds them alone."""


class Scorer(Protocol):
    """What the sampler needs of a model or of a draft head."""

    config: ModelConfig
    """The model's settings, in which the head counts are those of this rank."""
    ops: Ops
    ranks: Ranks | None
    """The tensor-parallel group, or None if this worker runs the model alone."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the float32 logits [tokens, vocab] of some final hidden states."""


class Model(Scorer, Protocol):
    """A decoder-only language model, or one tensor-parallel rank's shard of it."""

    device: torch.device
    dtype: torch.dtype
    modules: list[WeightSlice]
    """The projections that a LoRA adapter can target. The kernels refer to them by index."""

    def forward(self, ctx: ForwardContext, hidden: Tensor) -> None:
        """Runs the batch through the model, and leaves the final hidden states in `hidden`.

        `hidden` is [tokens, hidden_size]. On entry it holds the spans' embeddings, at the tokens
        whose id is -1. With `ctx.last_tokens`, the result is only those tokens' states, at the
        front of `hidden`.
        """
