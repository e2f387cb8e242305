"""The Triton backend: every op of `kernels/interface.py` for NVIDIA GPUs.

Large matmuls go to cuBLAS, and a few simple ops are the reference backend's plain torch. A size
that changes while serving never reaches a kernel as a specialized argument, so a model needs only
a fixed few variants of each kernel, and all of them compile at start-up.

In the kernels, upper-case arguments are compile-time constants. `BLOCK_M`, `BLOCK_N` and the like
are tile sizes, whereas `BLOCK_SIZE` is the number of tokens in a block of the KV cache. A `PADDED_`
size is rounded up to a power of two, as `tl.arange` requires. `launching.py` explains `USE_PDL`.
"""

from headrace.kernels.cuda.attention.joint_norm import joint_qk_norm
from headrace.kernels.cuda.attention.one_token import attend_one_token
from headrace.kernels.cuda.attention.plan import plan_attention
from headrace.kernels.cuda.attention.rope import rope_and_store
from headrace.kernels.cuda.delta.commit import commit_drafts
from headrace.kernels.cuda.delta.gated_norm import gated_norm
from headrace.kernels.cuda.delta.plan import plan_delta
from headrace.kernels.cuda.draft_heads import spread_logits, store_states
from headrace.kernels.cuda.encoder.attention import plan_two_way
from headrace.kernels.cuda.encoder.layers import activated_linear, add_layer_norm
from headrace.kernels.cuda.inputs import apply_writes, embed, prepare_inputs
from headrace.kernels.cuda.latent import absorb_queries, expand_values, store_latents
from headrace.kernels.cuda.latent_one_token import attend_one_latent
from headrace.kernels.cuda.launching import compiling
from headrace.kernels.cuda.layers import (
    add_rms_norm,
    linear,
    logits,
    norm_gated_linear,
    norm_linear,
    norm_linear_pair,
    normed_sum,
    rms_norm,
)
from headrace.kernels.cuda.lora.linear import plan_lora
from headrace.kernels.cuda.matmul.experts import plan_experts
from headrace.kernels.cuda.matmul.packing import load_grouped, new_grouped
from headrace.kernels.cuda.pointwise import add, copy_sum, gate
from headrace.kernels.cuda.sampling.controls import (
    append_tokens,
    bias_and_ban,
    mask_logits,
    penalize,
)
from headrace.kernels.cuda.sampling.cutoffs import find_cutoffs
from headrace.kernels.cuda.sampling.drafts import match_ngrams, store_drafts
from headrace.kernels.cuda.sampling.gumbel import sample
from headrace.kernels.cuda.sampling.scoring import copy_logits, logprobs
from headrace.kernels.cuda.streams import in_parallel
from headrace.kernels.reference.controls import ban_padding
from headrace.kernels.reference.inputs import select
from headrace.kernels.reference.layers import cap_logits
from headrace.kernels.reference.matrices import load_channels, new_linear

__all__ = [
    "absorb_queries",
    "activated_linear",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "append_tokens",
    "apply_writes",
    "attend_one_latent",
    "attend_one_token",
    "ban_padding",
    "bias_and_ban",
    "cap_logits",
    "commit_drafts",
    "compiling",
    "copy_logits",
    "copy_sum",
    "embed",
    "expand_values",
    "find_cutoffs",
    "gate",
    "gated_norm",
    "in_parallel",
    "joint_qk_norm",
    "linear",
    "load_channels",
    "load_grouped",
    "logits",
    "logprobs",
    "mask_logits",
    "match_ngrams",
    "new_grouped",
    "new_linear",
    "norm_gated_linear",
    "norm_linear",
    "norm_linear_pair",
    "normed_sum",
    "penalize",
    "plan_attention",
    "plan_delta",
    "plan_experts",
    "plan_lora",
    "plan_two_way",
    "prepare_inputs",
    "rms_norm",
    "rope_and_store",
    "sample",
    "select",
    "spread_logits",
    "store_drafts",
    "store_latents",
    "store_states",
]
