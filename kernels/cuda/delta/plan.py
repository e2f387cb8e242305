"""Plans a step's Gated DeltaNet or Mamba-2 work once, and launches the kernels of each layer.

Grids depend only on the padded size of the batch, so a CUDA graph can replay them.
"""

import torch
import triton
from torch import Tensor

from headrace.kernels.cuda.attention.plan import WHOLE_CONTEXT, count_work
from headrace.kernels.cuda.delta.convolution import convolve_decodes, convolve_prefills
from headrace.kernels.cuda.delta.decode import advance_decodes
from headrace.kernels.cuda.delta.heads import LayerArguments, head_shape
from headrace.kernels.cuda.delta.mamba_prefill import advance_mamba_prefills
from headrace.kernels.cuda.delta.prefill import advance_prefills, choose_chunk_size
from headrace.kernels.cuda.delta.scan import DECODE_TILE, PREFILL_TILE, find_runs, scan
from headrace.kernels.cuda.streams import run_branches
from headrace.kernels.interface import DeltaNetFn
from headrace.kernels.state import Batch, DeltaNetState, MambaWeights, RecurrentWeights

# A step with prefills may have any number of decodes. Its grids have programs for only this many,
# which take several in turn, since launching idle programs takes time too.
_PARALLEL_DECODES = 32


def plan_delta(batch: Batch, dtype: torch.dtype) -> DeltaNetFn:
    """Counts the step's chunks, and returns the function that runs one recurrent layer."""
    num_tokens = len(batch.positions)
    decode_programs = min(num_tokens, _PARALLEL_DECODES) if batch.has_prefills else num_tokens
    chunk_size = choose_chunk_size(dtype)
    # Attention's planner counts a prefill's chunks as query tiles.
    chunk_ends = count_work(
        batch, None, queries_per_kv=1, window=None, block_n=WHOLE_CONTEXT, block_m=chunk_size
    ).prefill_ends
    runs = None if batch.order.depths is None else find_runs(batch, with_prefills=False)

    def delta_net(
        qkvz: Tensor, ba: Tensor, weights: RecurrentWeights, state: DeltaNetState
    ) -> Tensor:
        arguments = _layer_arguments(qkvz, ba, weights, state)
        convolution = qkvz, weights, state.conv_state, arguments, batch

        def decodes() -> None:
            if runs and _may_have_drafts(batch, state):
                leading = qkvz[: len(batch.order.rows)]  # Decodes come first, one in each slot.
                scan(leading, weights, state, arguments, batch, runs, DECODE_TILE)
            else:
                convolve_decodes(*convolution, decode_programs)
                advance_decodes(arguments, batch, decode_programs)

        def prefills() -> None:
            convolve_prefills(*convolution, chunk_ends, chunk_size)
            if isinstance(weights, MambaWeights):
                advance_mamba_prefills(arguments, batch)
            else:
                advance_prefills(arguments, batch, chunk_ends)

        if batch.has_prefills:  # Decodes are bound by memory, and short prefills by latency.
            run_branches(prefills, decodes)
        else:
            decodes()
        return arguments.out

    return delta_net


def plan_invariant_delta(batch: Batch, dtype: torch.dtype) -> DeltaNetFn:
    """Returns a function that scans every token, so that prefills and decodes round alike."""
    runs = find_runs(batch, with_prefills=True)

    def delta_net(
        qkvz: Tensor, ba: Tensor, weights: RecurrentWeights, state: DeltaNetState
    ) -> Tensor:
        arguments = _layer_arguments(qkvz, ba, weights, state)
        scan(qkvz, weights, state, arguments, batch, runs, PREFILL_TILE)
        return arguments.out

    return delta_net


def _may_have_drafts(batch: Batch, state: DeltaNetState) -> bool:
    """Returns whether a step of this kind and padded size can have drafts.

    A graph serves steps with and without drafts, so only that can choose the kernels. Decodes with
    drafts fit the draft slots, and no step is padded beyond the next power of two.
    """
    assert state.draft_inputs is not None
    most = int(triton.next_power_of_2(len(state.draft_inputs)))
    return batch.has_prefills or len(batch.positions) <= most


def _layer_arguments(
    qkvz: Tensor, ba: Tensor, weights: RecurrentWeights, state: DeltaNetState
) -> LayerArguments:
    """Allocates a layer's results, and gathers its tensors as the kernels take them."""
    channels = weights.conv_weight.shape[1]
    _, value_heads, _, value_dim = state.recurrent_state.shape
    is_mamba, decays = isinstance(weights, MambaWeights), (weights.decay_rates, weights.dt_bias)
    return LayerArguments(
        qkv=qkvz.new_empty(len(qkvz), channels),
        z=None if is_mamba else (qkvz[:, channels:], qkvz.stride(0)),
        ba=(ba, ba.stride(0)),
        layer=(
            (*decays, weights.skip)
            if isinstance(weights, MambaWeights)
            else (*decays, weights.norm.weight, weights.norm.eps)
        ),
        states=(state.recurrent_state, state.pending_updates, state.recurrent_state.stride(0)),
        out=qkvz.new_empty(len(qkvz), value_heads * value_dim),
        shape=(*head_shape(state), is_mamba),
    )
