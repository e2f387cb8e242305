"""Lists the flags of vLLM that change neither an answer nor who has access, and so are accepted."""

from functools import partial

from headrace.config.limits import BLOCK_SIZE, MAX_LOGPROBS
from headrace.config.vllm.rule import Outcome, Rule

_rule = partial(Rule, Outcome.NO_EFFECT)

# This also covers every variable that starts with VLLM_ and is in none of the tables.
OTHER_VARIABLES = _rule("Headrace does not read these variables of vLLM")

NO_EFFECT = (
    _rule(
        "Headrace does not use torch.compile, and captures its own graphs as it starts",
        switches="enforce_eager jit_monitor_verbose",
        values="compilation_config optimization_level performance_mode jit_monitor_mode "
        "max_cudagraph_capture_size",
        lists="cudagraph_capture_sizes",
    ),
    _rule(
        "Headrace chooses its own kernels",
        switches="enable_flashinfer_autotune monokernel use_fp64_gumbel use_replayssm "
        "enable_mamba_cache_stochastic_rounding enable_flash_late_interaction "
        "allow_deprecated_quantization",
        values="attention_backend attention_config moe_backend linear_backend kernel_config "
        "ir_op_priority mamba_backend mamba_prefill_backend mamba_ssu_algorithm "
        "mamba_cache_philox_rounds gdn_prefill_backend kda_prefill_backend kda_decode_backend "
        "sparse_indexer_topk_backend replayssm_buffer_len engram_config additional_config",
    ),
    _rule(
        "Headrace refuses the routes of vLLM's transfers, and has other ways to update weights",
        values="weight_transfer_config",
    ),
    _rule(
        "Headrace always schedules asynchronously and by priority, and prefills in chunks",
        switches="async_scheduling enable_chunked_prefill long_prefill_token_threshold_adaptive "
        "scheduler_reserve_full_isl",
        values="scheduling_policy async_scheduling_depth long_prefill_token_threshold watermark "
        "max_num_scheduled_tokens max_num_active_seqs max_num_queued_tokens stream_interval "
        "prefill_schedule_interval cache_aware_admission_window cache_aware_admission_threshold",
    ),
    _rule(
        f"Headrace lays out its own KV cache, in blocks of {BLOCK_SIZE} tokens",
        switches="enable_extensible_kv_cache kv_sharing_fast_prefill swa_bounded_replay "
        "disable_hybrid_kv_cache_manager enable_mamba_shared_prefix_checkpoint "
        "enable_cumem_allocator",
        values="block_size prefix_caching_hash_algo prefix_cache_retention_interval "
        "prefix_match_unit mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype",
    ),
    _rule("`/inference/v1/generate` is always served", switches="enable_scale_out"),
    _rule(
        "To size the KV cache, use `--kv-cache-memory-bytes`", variables="VLLM_CPU_KVCACHE_SPACE"
    ),
    _rule(
        "Headrace keeps the weights on the device, and has its own way to offload the KV cache",
        values="cpu_offload_gb offload_backend offload_group_size offload_num_in_group "
        "offload_prefetch_step kv_offloading_backend "
        "max_num_inflight_kv_loads max_async_kv_loads_per_step",
        lists="cpu_offload_params offload_params",
    ),
    _rule(
        "Headrace downloads and loads only the files that it needs, in its own way",
        switches="use_tqdm_on_load shuffle_safetensors_files",
        values="safetensors_load_strategy safetensors_prefetch_num_threads pt_load_map_location "
        "safetensors_prefetch_block_size model_loader_extra_config max_parallel_loading_workers",
        lists="ignore_patterns",
    ),
    _rule(
        "Headrace places the experts once, on the GPUs of `--tensor-parallel-size`, and each "
        "replica of `--data-parallel-size` holds the whole model",
        switches="enable_ep_weight_filter enable_eplb enable_elastic_ep enable_dbo",
        values="all2all_backend eplb_config expert_placement_strategy elastic_ep_max_dp_size "
        "ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule",
    ),
    _rule(
        "Headrace's processes find and talk to each other in their own way",
        switches="disable_custom_all_reduce disable_nccl_for_dp_synchronization dcp_q_replicate "
        "enable_batch_sharded_sampling enable_hc_sp enable_shm_tensor_arena numa_bind",
        values="master_addr master_port data_parallel_address data_parallel_rpc_port "
        "data_parallel_coordinator_startup_timeout_seconds data_parallel_supervisor_port "
        "dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval "
        "dp_supervisor_probe_failure_threshold distributed_timeout_seconds "
        "cpu_distributed_timeout_seconds decode_context_parallel_size dcp_comm_backend "
        "dcp_kv_cache_interleave_size cp_kv_cache_interleave_size pp_microbatch_min_tokens "
        "headless_client_handshake_address renderer_num_workers",
        lists="numa_bind_nodes numa_bind_cpus",
    ),
    _rule(
        "Headrace always replaces a process that fails or hangs; see `--max-restarts` and "
        "`--step-timeout`",
        switches="enable_fault_tolerance",
        values="fault_tolerance_config watchdog_config",
        variables="VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS",
    ),
    _rule(
        "Headrace runs adapters in its own way, and keeps every loaded one in host memory",
        switches="fully_sharded_loras specialize_active_lora enable_tower_connector_lora "
        "enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras",
        values="max_cpu_loras lora_dtype lora_split_k_reduction max_lora_cls_labels",
    ),
    _rule(
        "Headrace runs the vision tower and caches its output in its own way, and reads no video",
        switches="skip_mm_profiling interleave_mm_strings "
        "disable_chunked_mm_input mm_device_do_normalize trust_request_mm_kwargs",
        values="mm_encoder_tp_mode mm_processor_cache_type "
        "mm_hasher_algorithm mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name "
        "mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path "
        "mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin mm_tensor_ipc "
        "mm_processor_device mm_ipc_gpu_memory_gb video_pruning_rate video_pruning_method "
        "encoder_cache_size ec_events_config ec_manager_config",
    ),
    _rule(
        "Headrace always gives a message's text to the chat template as one string",
        values="chat_template_content_format",
    ),
    _rule(
        "Headrace always reports cached tokens, and returns `X-Request-Id`",
        switches="enable_prompt_tokens_details enable_request_id_headers",
    ),
    _rule(
        "Headrace has its own fixed limits on a request, such as "
        f"{MAX_LOGPROBS} logprobs, and its own settings for HTTP connections",
        values="max_logprobs max_tokenize_tokens h11_max_incomplete_event_size "
        "h11_max_header_count sse_keep_alive_interval",
    ),
    _rule(
        "Headrace refuses a `--max-model-len` above the model's context length, which "
        "`--hf-overrides` can extend",
        variables="VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    ),
    _rule(
        "Headrace's log has one level, and never holds a prompt or a reply; `--access-log` adds "
        "a line for each request",
        switches="enable_log_requests enable_log_outputs enable_log_deltas log_error_stack "
        "aggregate_engine_logging enable_logging_iteration_details fail_on_environ_validation",
        values="uvicorn_log_level log_level logging_config max_log_len",
        variables="VLLM_LOGGING_LEVEL",
    ),
    _rule(
        "Headrace has a fixed set of metrics, and no traces, events, profiler or fingerprint",
        switches="enable_server_load_tracking enable_per_request_metrics kv_cache_metrics "
        "cudagraph_metrics enable_mfu_metrics enable_layerwise_nvtx_tracing ray_workers_use_nsight",
        values="otlp_traces_endpoint show_hidden_metrics_for_version kv_cache_metrics_sample "
        "custom_histogram_buckets per_request_spec_decode_metrics kv_events_config "
        "profiler_config fingerprint_mode fingerprint_value",
        lists="collect_detailed_traces",
    ),
    _rule(
        "Headrace has no API documentation pages, and no Cohere routes",
        switches="disable_fastapi_docs enable_offline_docs cohere_is_reasoning_model",
        values="cohere_format",
    ),
    _rule(
        "Only earlier releases of vLLM have these, and Headrace does not need them",
        switches="disable_log_requests enable_reasoning use_v2_block_manager disable_cascade_attn "
        "disable_frontend_multiprocessing disable_mm_preprocessor_cache disable_async_output_proc",
        values="swap_space guided_decoding_backend max_seq_len_to_capture num_scheduler_steps "
        "preemption_mode max_num_partial_prefills max_long_partial_prefills mamba_cache_mode "
        "tokenizer_pool_size",
        lists="cuda_graph_sizes",
    ),
)
