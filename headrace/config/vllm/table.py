"""Looks up the rule for any of vLLM's flags and variables that is not one of Headrace's own."""

from headrace.config.vllm.applied import APPLIED
from headrace.config.vllm.no_effect import NO_EFFECT
from headrace.config.vllm.refused import REFUSED

RULES = (*APPLIED, *NO_EFFECT, *REFUSED)
FLAG_RULES = {name: rule for rule in RULES for name in rule.flags}
VARIABLE_RULES = {name: rule for rule in RULES for name in rule.variables.split()}
SHORT_FORMS = {
    "-ac": "attention_config",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-n": "nnodes",
    "-O": "optimization_level",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-r": "node_rank",
    "-sc": "speculative_config",
}
