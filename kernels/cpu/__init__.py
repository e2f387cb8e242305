"""The CPU backend implements every op of `interface.Ops` in numba, for float32 and bfloat16.

Each file holds a few kernels, and the ops that launch them; `interface.py` documents the ops. To
read a kernel, start with `runtime/launching.py`, which says how it is called, and
`runtime/vectors.py`, which defines `load`, `store` and the other vector operations.
"""

from contextlib import nullcontext as compiling

from headrace.kernels.cpu.attention import plan_attention
from headrace.kernels.cpu.controls import (
    append_tokens,
    ban_padding,
    bias_and_ban,
    mask_logits,
    penalize,
)
from headrace.kernels.cpu.delta import commit_drafts, gated_norm, plan_delta
from headrace.kernels.cpu.drafts import match_ngrams, spread_logits, store_drafts
from headrace.kernels.cpu.encoder.attention import plan_two_way
from headrace.kernels.cpu.encoder.layers import activated_linear, add_layer_norm
from headrace.kernels.cpu.experts import plan_experts
from headrace.kernels.cpu.grouped.packing import load_grouped, new_grouped
from headrace.kernels.cpu.inputs import apply_writes, prepare_inputs, select, store_states
from headrace.kernels.cpu.latent import absorb_queries, expand_values, store_latents
from headrace.kernels.cpu.layers import (
    add_rms_norm,
    linear,
    logits,
    norm_gated_linear,
    norm_linear,
    norm_linear_pair,
    normed_sum,
    rms_norm,
)
from headrace.kernels.cpu.lora import plan_lora
from headrace.kernels.cpu.pointwise import add, cap_logits, copy_sum, gate
from headrace.kernels.cpu.rope import joint_qk_norm, rope_and_store
from headrace.kernels.cpu.runtime.launching import record, use_threads
from headrace.kernels.cpu.runtime.packing import embed, load_channels, new_linear
from headrace.kernels.cpu.sampling import find_cutoffs, sample
from headrace.kernels.cpu.scoring import copy_logits, logprobs
from headrace.kernels.reference.layers import in_parallel

attend_one_latent = attend_one_token = None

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
    "record",
    "rms_norm",
    "rope_and_store",
    "sample",
    "select",
    "spread_logits",
    "store_drafts",
    "store_latents",
    "store_states",
    "use_threads",
]
