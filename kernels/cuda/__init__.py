"""Every op in Triton, with cuBLAS for the large products.

Sizes that change while serving never reach a kernel as a specialized argument, so each op has a
fixed few variants for a model.
"""

from headrace.kernels.cuda.attention import plan_attention
from headrace.kernels.cuda.controls import append_tokens, bias_and_ban, mask_logits, penalize
from headrace.kernels.cuda.cutoffs import find_cutoffs
from headrace.kernels.cuda.drafts import match_ngrams, store_drafts
from headrace.kernels.cuda.gumbel import draw
from headrace.kernels.cuda.inputs import apply_writes, embed, prepare_inputs
from headrace.kernels.cuda.launching import compiling
from headrace.kernels.cuda.layers import (
    add_rms_norm,
    linear,
    logits,
    norm_gated_linear,
    norm_linear,
)
from headrace.kernels.cuda.lora import plan_adapters
from headrace.kernels.cuda.rope import rope_and_store
from headrace.kernels.cuda.scoring import keep_logits, logprobs
from headrace.kernels.reference.controls import ban_padding
from headrace.kernels.reference.inputs import select
from headrace.kernels.reference.matrices import load_lines, new_linear

__all__ = [
    "add_rms_norm",
    "append_tokens",
    "apply_writes",
    "ban_padding",
    "bias_and_ban",
    "compiling",
    "draw",
    "embed",
    "find_cutoffs",
    "keep_logits",
    "linear",
    "load_lines",
    "logits",
    "logprobs",
    "mask_logits",
    "match_ngrams",
    "new_linear",
    "norm_gated_linear",
    "norm_linear",
    "penalize",
    "plan_adapters",
    "plan_attention",
    "prepare_inputs",
    "rope_and_store",
    "select",
    "store_drafts",
]
