"""Lists the flags and variables of vLLM that ask for something that Headrace does not do.

Each is still accepted with a value that asks for nothing, such as `--pipeline-parallel-size 1`.
"""

from functools import partial

from headrace.config.vllm.rule import Outcome, Rule

_rule = partial(Rule, Outcome.REFUSED)

IMAGES_ONLY = "Headrace reads image files, but not audio, video or a tower's output; remove it"
_ONE_MACHINE = (
    "Headrace does not span machines this way; start one server on each, or place replicas with "
    "`--distributed-executor-backend ray`"
)

REFUSED = (
    _rule(
        IMAGES_ONLY,
        switches="enable_mm_embeds mm_encoder_only",
        values="mm_tensor_refs_config",
    ),
    _rule(
        "Headrace reads every image in one way, and puts a transparent one on white; remove it",
        values="media_io_kwargs",
    ),
    _rule(
        "Headrace does not choose an adapter by a request's content; name it as the `model`",
        values="default_mm_loras",
    ),
    _rule(
        "vLLM has replaced it too; give `--runner pooling` or `--convert` instead",
        values="task",
        unless=("auto", "generate"),
    ),
    _rule(
        "Headrace has one way to sleep, which keeps its CUDA graphs and communicators; remove it",
        switches="sleep_mode_offload_cudagraph enable_nccl_comm_suspend "
        "checkpoint_prepare_on_startup",
        values="sleep_mode_backend",
        lists="sleep_preserve_parameter_names",
    ),
    _rule(
        "Headrace splits a model between GPUs only with `--tensor-parallel-size`; multiply that by "
        "this size instead, and for a model with experts consider `--enable-expert-parallel`",
        values="pipeline_parallel_size prefill_context_parallel_size",
        unless=("1",),
    ),
    _rule(_ONE_MACHINE, values="nnodes", unless=("1",)),
    _rule(
        _ONE_MACHINE,
        switches="headless data_parallel_hybrid_lb data_parallel_external_lb "
        "data_parallel_multi_port_external_lb",
        values="node_rank data_parallel_rank data_parallel_start_rank data_parallel_size_local",
    ),
    _rule(
        "Headrace does not pass a cache between servers; send each request to one server",
        switches="tokens_only",
        values="kv_transfer_config ec_transfer_config",
    ),
    _rule("Choose the GPUs with `CUDA_VISIBLE_DEVICES`", values="device_ids"),
    _rule(
        "Headrace reads only config.json and safetensors weights in Hugging Face's layout; use "
        "such a copy of the model",
        values="load_format config_format",
        unless=("auto", "hf", "mistral", "safetensors", "fastsafetensors", "runai_streamer"),
    ),
    _rule(
        "Headrace reads tokenizer.json or tekken.json, with a Jinja chat template; remove it, and "
        "give `--chat-template` if the model has none",
        values="tokenizer_mode",
        unless=("auto", "hf", "slow", "mistral"),
    ),
    _rule(
        "Headrace always needs a tokenizer; remove it, and send prompts as token ids",
        switches="skip_tokenizer_init",
    ),
    _rule(
        "Headrace runs the model as its config.json describes it; change that with "
        "`--hf-overrides`",
        switches="disable_sliding_window",
        values="hf_config_path",
    ),
    _rule(
        "Headrace runs no remote code but the tokenizer's; pin that with `--tokenizer-revision`",
        values="code_revision",
    ),
    _rule(
        "Headrace downloads only from Hugging Face; give the model's folder instead",
        variables="VLLM_USE_MODELSCOPE VLLM_MODEL_REDIRECT_PATH",
    ),
    _rule(
        "Headrace quantizes every layer alike, with `--quantization` and `--kv-cache-dtype`",
        switches="calculate_kv_scales",
        values="quantization_config",
        lists="kv_cache_dtype_skip_layers",
    ),
    _rule(
        "Headrace runs its own code for a model, or else that of transformers; remove it",
        values="model_impl",
        unless=("auto", "vllm", "transformers"),
    ),
    _rule(
        "Headrace cannot run code that was written for vLLM; remove it if you can do without",
        values="tool_parser_plugin reasoning_parser_plugin io_processor_plugin scheduler_cls "
        "worker_cls worker_extension_cls model_class_overrides",
        lists="logits_processors",
        variables="VLLM_PLUGINS",
    ),
    _rule(
        "Headrace applies the whole of an adapter, and only of one that has been loaded; see "
        "`--lora-modules`",
        lists="lora_target_modules",
        variables="VLLM_LORA_RESOLVER_CACHE_DIR VLLM_LORA_RESOLVER_HF_REPO_LIST",
    ),
    _rule(
        "Headrace has no such way to sample, and no such output; remove it if you can do without",
        switches="enable_return_routed_experts return_sampling_mask enable_trace_replay",
        values="watermark_config diffusion_config aux_output_config",
    ),
    _rule("Ban the tokens in each request, with `logit_bias`", lists="masked_token_ids"),
    _rule(
        "Set `return_tokens_as_token_ids` in each request", switches="return_tokens_as_token_ids"
    ),
    _rule(
        "Set `stream_options.include_usage` in each request", switches="enable_force_include_usage"
    ),
    _rule("A reply's role is always `assistant`", values="response_role", unless=("assistant",)),
    _rule(
        "Set `strict` on a tool, or `tool_choice`, in each request",
        values="tool_strict_level",
        unless=("auto",),
    ),
    _rule("Headrace runs no tools itself; let the client run them", values="tool_server"),
    _rule(
        "Headrace takes the reasoning tags from `--reasoning-parser`, and the effort from each "
        "request; remove it",
        values="reasoning_config reasoning_effort_map anthropic_disabled_thinking_effort",
        unless=("auto", "{}"),
    ),
    _rule(
        "Headrace never runs a request's own chat template; give it as `--chat-template`",
        switches="trust_request_chat_template",
    ),
    _rule(
        "Headrace checks the model's name in each request; list the names in `--served-model-name`",
        variables="VLLM_SKIP_MODEL_NAME_VALIDATION",
    ),
    _rule(
        "Headrace always takes `prompt_embeds`, as safetensors, and always has `/tokenizer_info`; "
        "block them in a proxy",
        switches="enable_prompt_embeds enable_tokenizer_info_endpoint",
        unless=("true",),
    ),
    _rule(
        "Headrace's HTTP server cannot do this; put a proxy in front of it that does",
        switches="enable_ssl_refresh",
        values="uds root_path middleware",
    ),
    _rule("Headrace has no gRPC server; use HTTP", switches="grpc", values="grpc_port"),
)
