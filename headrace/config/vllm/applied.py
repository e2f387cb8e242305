"""Lists the flags and variables of vLLM that Headrace applies through flags of its own.

`translation.py` does the applying. vLLM's flags that are fields of `ServerConfig` are not here.
"""

from functools import partial

from headrace.config.vllm.rule import Outcome, Rule

_rule = partial(Rule, Outcome.APPLIED)

APPLIED = (
    _rule("Sets `--gpu-memory-utilization`", values="device_memory_utilization"),
    _rule("Sets `--max-queued-requests`", values="max_num_queued_reqs"),
    _rule("Sets `--distributed-executor-backend`", values="data_parallel_backend"),
    _rule(
        "Sets `--kv-cache-tokens` to this many blocks of `--block-size` tokens",
        values="num_gpu_blocks_override",
    ),
    _rule(
        "Sets `--speculative` and `--num-speculative-tokens`. The methods `ngram`, "
        "`draft_model`, `mtp`, `eagle3` and `dflash` work, and the others are refused",
        values="speculative_config spec_method spec_model spec_tokens",
    ),
    _rule("Sets the key of this name in `--hf-overrides`", values="rope_scaling rope_theta"),
    _rule("Sets the opposite of `--access-log`", switches="disable_uvicorn_access_log"),
    _rule(
        "Its `reasoning_parser` sets that flag, its `backend` has no effect, and its other keys "
        "are refused when they are on",
        values="structured_outputs_config",
    ),
    _rule("Sets `--api-key`, unless `HEADRACE_API_KEY` does", variables="VLLM_API_KEY"),
    _rule("Sets `--deterministic`", variables="VLLM_BATCH_INVARIANT"),
    _rule(
        "With `--enable-lora` or `--lora-modules`, sets `--allow-runtime-lora-updating`",
        variables="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    ),
    _rule("Sets `--enable-control-routes`", variables="VLLM_SERVER_DEV_MODE"),
    _rule("`0` sets `--responses-store-bytes 0`", variables="VLLM_ENABLE_RESPONSES_API_STORE"),
    _rule("Stands in for `HEADRACE_LOG_STATS_INTERVAL`", variables="VLLM_LOG_STATS_INTERVAL"),
    _rule("Stands in for `HEADRACE_STARTUP_TIMEOUT`", variables="VLLM_ENGINE_READY_TIMEOUT_S"),
)
