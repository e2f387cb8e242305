"""The reference backend implements every op of `interface.Ops` in plain torch.

It defines what each op means, and the Triton and numba backends are tested against it. It also runs
float16 models on a CPU. The ops' shapes and contracts are documented once, in `interface.py`.
"""

from contextlib import nullcontext as compiling

from headrace.kernels.reference.attention import (
    absorb_queries,
    expand_values,
    joint_qk_norm,
    plan_attention,
    plan_two_way,
    rope_and_store,
    store_latents,
)
from headrace.kernels.reference.controls import ban_padding, bias_and_ban, mask_logits, penalize
from headrace.kernels.reference.delta import commit_drafts, gated_norm, plan_delta
from headrace.kernels.reference.drafts import match_ngrams, spread_logits, store_drafts
from headrace.kernels.reference.experts import plan_experts
from headrace.kernels.reference.grouped import load_grouped, new_grouped
from headrace.kernels.reference.inputs import (
    append_tokens,
    apply_writes,
    embed,
    prepare_inputs,
    select,
    store_states,
)
from headrace.kernels.reference.layers import (
    activated_linear,
    add,
    add_layer_norm,
    add_rms_norm,
    cap_logits,
    copy_sum,
    gate,
    in_parallel,
    linear,
    logits,
    norm_gated_linear,
    norm_linear,
    norm_linear_pair,
    normed_sum,
    rms_norm,
)
from headrace.kernels.reference.lora import plan_lora
from headrace.kernels.reference.matrices import load_channels, new_linear
from headrace.kernels.reference.sampling import find_cutoffs, sample
from headrace.kernels.reference.scoring import copy_logits, logprobs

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
    "rms_norm",
    "rope_and_store",
    "sample",
    "select",
    "spread_logits",
    "store_drafts",
    "store_latents",
    "store_states",
]
