"""vLLM's arguments that are not Halimede's own settings, and what becomes of each: one table for flags, `LLM` and
model.json. It follows vLLM 0.36, and keeps the older names that launch lines still have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from halimede.config.text import json_or_text
from halimede.protocol.errors import LoadError

Takes = Literal["switch", "value", "list"]
Settings = dict[str, Any]


@dataclass(frozen=True)
class Argument:
    """With neither `missing` nor `becomes`, it tunes vLLM's insides or asks for what Halimede does anyway."""

    takes: Takes
    missing: str | None = None  # the feature that it asks for, unless its value is one of `idle`
    idle: tuple[str, ...] = ()
    becomes: Callable[[Any], Settings] | None = None


def _each(names: str, missing: str | None = None, *idle: str) -> dict[str, Argument]:
    """A name that ends in `!` is a switch, and one that ends in `+` takes a list."""
    takes: dict[str, Takes] = {"!": "switch", "+": "list"}
    return {name.rstrip("!+"): Argument(takes.get(name[-1], "value"), missing, idle) for name in names.split()}


def _inside(setting: str, key: str, convert: Callable[[Any], Any] = lambda value: value) -> Argument:
    return Argument("value", becomes=lambda value: {setting: {key: convert(value)}})


def _structured_outputs(value: Any) -> Settings:
    if not isinstance(given := json_or_text(value), dict):
        raise LoadError("structured_outputs_config: must be a JSON object")
    idle = ("backend", "disable_fallback", "disable_any_whitespace")  # the last is how Halimede writes JSON anyway
    unknown = [key for key, each in given.items() if each and key not in (*idle, "reasoning_parser")]
    if unknown:
        raise LoadError(f"structured_outputs_config: Halimede lacks {unknown[0]!r:.80}")
    return {"reasoning_parser": given["reasoning_parser"]} if given.get("reasoning_parser") else {}


def _task(value: Any) -> Settings:
    converts = {"embed": "embed", "embedding": "embed", "classify": "classify"}
    if value not in ("auto", "generate", "score", *converts):
        raise LoadError(f"task: Halimede lacks {value!r:.80}; it has generate, embed, classify and score")
    return {"convert": converts[value]} if value in converts else {"runner": "pooling" if value == "score" else value}


def _media_io(value: Any) -> Settings:
    if not isinstance(given := json_or_text(value), dict) or given.get("image"):
        raise LoadError("media_io_kwargs: must be a JSON object, and Halimede lacks options for reading images")
    if not isinstance(video := given.get("video", {}), dict):
        raise LoadError("media_io_kwargs: video must be an object")
    for key in video.keys() - {"num_frames", "fps", "video_backend", "backend"}:  # the last two choose a library
        raise LoadError(f"media_io_kwargs: video takes num_frames and fps, and not {key!r:.80}")
    return {f"video_{key}": video[key] for key in ("num_frames", "fps") if video.get(key, -1) != -1}


_KERNELS = """additional_config async_scheduling! async_scheduling_depth attention_backend attention_config
    calculate_kv_scales! compilation_config cuda_graph_sizes+ cudagraph_capture_sizes+ disable_async_output_proc!
    disable_cascade_attn! enable_flash_late_interaction! enable_flashinfer_autotune! engram_config gdn_prefill_backend
    guided_decoding_backend guided_decoding_disable_any_whitespace! guided_decoding_disable_fallback! ir_op_priority
    kda_decode_backend kda_prefill_backend kernel_config linear_backend mamba_backend mamba_prefill_backend
    mamba_ssu_algorithm max_cudagraph_capture_size max_seq_len_to_capture moe_backend monokernel! optimization_level
    performance_mode sparse_indexer_topk_backend use_fp64_gumbel! disable_frontend_multiprocessing! api_server_count
    renderer_num_workers tokenizer_pool_size"""
_SCHEDULING = """cache_aware_admission_threshold cache_aware_admission_window disable_chunked_mm_input!
    enable_chunked_prefill! enable_prefill_hold! long_prefill_token_threshold long_prefill_token_threshold_adaptive!
    max_async_kv_loads_per_step max_long_partial_prefills max_num_active_seqs max_num_inflight_kv_loads
    max_num_partial_prefills max_num_scheduled_tokens num_lookahead_slots num_scheduler_steps pp_microbatch_min_tokens
    preemption_mode prefill_hold_max_wait prefill_hold_ttft_weight prefill_schedule_interval scheduler_reserve_full_isl!
    stream_interval watermark"""
_MEMORY = """disable_hybrid_kv_cache_manager! enable_cumem_allocator! enable_extensible_kv_cache!
    enable_mamba_cache_stochastic_rounding! enable_mamba_shared_prefix_checkpoint! enable_nccl_comm_suspend!
    kv_sharing_fast_prefill! mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds
    mamba_ssm_cache_dtype prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit
    replayssm_buffer_len swa_bounded_replay! use_replayssm! use_v2_block_manager!"""
_PARALLELISM = """all2all_backend all2all_timeout_seconds cp_kv_cache_interleave_size cpu_distributed_timeout_seconds
    data_parallel_backend data_parallel_coordinator_startup_timeout_seconds data_parallel_rpc_port
    data_parallel_supervisor_port dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend
    dcp_kv_cache_interleave_size dcp_q_replicate! decode_context_parallel_size disable_custom_all_reduce!
    disable_nccl_for_dp_synchronization! distributed_executor_backend distributed_timeout_seconds
    dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval
    enable_batch_sharded_sampling! enable_dbo! enable_ep_weight_filter! enable_eplb!
    enable_fault_tolerance! enable_hc_sp! enable_shm_tensor_arena! eplb_config expert_placement_strategy
    fault_tolerance_config headless_client_handshake_address max_parallel_loading_workers
    num_redundant_experts numa_bind! numa_bind_cpus+ numa_bind_nodes+ ray_workers_use_nsight! ubatch_size
    watchdog_config"""
_LOADING = """allow_deprecated_quantization! checkpoint_prepare_on_startup! config_format fail_on_environ_validation!
    ignore_patterns+ model_loader_extra_config model_share_config pt_load_map_location release_weight_page_cache!
    safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
    shuffle_safetensors_files! skip_tokenizer_init! tokenizer_mode use_tqdm_on_load!"""
_MEDIA = """disable_mm_preprocessor_cache! encoder_cache_size interleave_mm_strings! mm_device_do_normalize!
    mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_every_wrap!
    mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_tp_mode mm_hasher_algorithm
    mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_shm_cache_buffer_name
    mm_shm_cache_max_object_size_mb mm_tensor_ipc skip_mm_profiling!"""
_LOGGING = """aggregate_engine_logging! disable_log_requests! disable_log_stats! jit_monitor_mode jit_monitor_verbose!
    log_error_stack! uvicorn_log_level"""
_FRONT_END = """chat_template_content_format disable_fastapi_docs! enable_auto_tool_choice! enable_prompt_token_ids!
    enable_prompt_tokens_details! enable_reasoning! enable_request_id_headers! enable_server_load_tracking!
    endpoint_plugin_stop_timeout h11_max_header_count h11_max_incomplete_event_size"""
_LORA_TUNING = """enable_lora_embedding_modules! enable_mixed_moe_lora_format! enable_moe_shared_loras!
    enable_tower_connector_lora! fully_sharded_loras! lora_dtype lora_split_k_reduction
    max_expert_lora_rank max_lora_cls_labels specialize_active_lora!"""

ARGUMENTS: dict[str, Argument] = {
    **_each(" ".join([_KERNELS, _SCHEDULING, _MEMORY, _PARALLELISM, _LOADING, _MEDIA, _LOGGING, _FRONT_END])),
    **_each(_LORA_TUNING),
    "num_gpu_blocks_override": Argument("value", becomes=lambda value: {"num_blocks": value}),
    "max_num_queued_reqs": Argument("value", becomes=lambda value: {"max_queue_size": value}),
    "structured_outputs_config": Argument("value", becomes=_structured_outputs),
    "media_io_kwargs": Argument("value", becomes=_media_io),
    "rope_scaling": _inside("hf_overrides", "rope_scaling", json_or_text),
    "rope_theta": _inside("hf_overrides", "rope_theta", json_or_text),
    "spec_method": _inside("speculative_config", "method"),
    "spec_model": _inside("speculative_config", "model"),
    "spec_tokens": _inside("speculative_config", "num_speculative_tokens", json_or_text),
    "speculative_model": _inside("speculative_config", "model"),
    "num_speculative_tokens": _inside("speculative_config", "num_speculative_tokens", json_or_text),
    **_each("headless!", "a server without its APIs, except on a node whose --node-rank is above 0"),
    **_each("enable_sleep_mode! sleep_mode_backend sleep_mode_offload_cudagraph! sleep_preserve_parameter_names+"),
    **_each(
        """cpu_offload_gb cpu_offload_params+ offload_backend offload_group_size offload_num_in_group offload_params+
        offload_prefetch_step""",
        "weights that stay in host memory",
        *("0", "0.0", "auto"),
    ),
    **_each("kv_offloading_backend", "LMCache; --kv-offloading-path keeps blocks in a folder", "native"),
    **_each("kv_cache_dtype_skip_layers+", "a cache type for each layer"),
    **_each("max_num_queued_tokens", "a limit on the queue's tokens; use --max-queue-size"),
    **_each("video_pruning_method video_pruning_rate", "pruning of a video's tokens", "0", "0.0"),
    **_each("lora_target_modules+", "a way to apply only a part of an adapter"),
    **_each("log_level logging_config enable_log_deltas!", "these settings of the log; set LOGURU_LEVEL", "info"),
    **_each(
        """collect_detailed_traces+ cudagraph_metrics! custom_histogram_buckets enable_layerwise_nvtx_tracing!
        enable_logging_iteration_details! enable_mfu_metrics! kv_cache_metrics! kv_cache_metrics_sample profiler_config
        show_hidden_metrics_for_version""",
        "these metrics, traces and profiles",
    ),
    **_each("fingerprint_mode fingerprint_value", "system_fingerprint in replies", "none"),
    **_each(
        "cohere_format cohere_is_reasoning_model! enable_offline_docs!", "Cohere's chat API, and pages of API docs"
    ),
    **_each("default_mm_loras", "adapters that are chosen by a prompt's media"),
    "task": Argument("value", becomes=_task),
    "override_pooler_config": Argument("value", becomes=lambda value: {"pooler_config": value}),
    **_each("ec_transfer_config ec_manager_config mm_encoder_only!", "image encoders on other servers"),
    **_each("kv_events_config ec_events_config", "cache events"),
    **_each(
        """data_parallel_address data_parallel_external_lb! data_parallel_hybrid_lb! data_parallel_rank
        data_parallel_multi_port_external_lb! data_parallel_size_local data_parallel_start_rank enable_elastic_ep!
        elastic_ep_max_dp_size""",
        "vLLM's coordination of replicas; use -dp with --nnodes",
    ),
    **_each("prefill_context_parallel_size", "context parallelism", "1"),
    **_each(
        """io_processor_plugin logits_processors+ middleware model_class_overrides reasoning_parser_plugin
        scheduler_cls tool_parser_plugin tool_server worker_cls worker_extension_cls""",
        "vLLM's plug-ins",
        "auto",
        "",
    ),
    **_each("enable_mm_embeds! enable_prompt_embeds! mm_tensor_refs_config", "embeddings as input"),
    **_each(
        """aux_output_config enable_per_request_metrics! enable_return_routed_experts! enable_trace_replay!
        per_request_spec_decode_metrics return_sampling_mask!""",
        "these outputs",
        "none",
    ),
    **_each(
        """anthropic_disabled_thinking_effort
        enable_force_include_usage! exclude_tools_when_tool_choice_none! masked_token_ids+ reasoning_config
        reasoning_effort_map response_role tool_strict_level watermark_config""",
        "server-wide defaults for request fields",
        "assistant",
    ),
    **_each("trust_request_chat_template! trust_request_mm_kwargs!", "templates and processor settings in requests"),
    **_each("diffusion_config omni!", "diffusion and audio models"),
    **_each("disable_sliding_window! quantization_config", "changes to a checkpoint's attention or quantization"),
    **_each("code_revision hf_config_path tokenizer_revision", "a model's files from several revisions", "main"),
    **_each("hf_token", "a hub token as a flag; set HF_TOKEN", "true"),
    **_each(
        "enable_scale_out! enable_ssl_refresh! enable_tokenizer_info_endpoint! grpc! tokens_only! uds",
        "vLLM's other servers and sockets",
    ),
}

SHORT_FLAGS = {
    **{"-ac": "attention_config", "-asc": "api_server_count", "-cc": "compilation_config", "-dc": "diffusion_config"},
    **{"-dcp": "decode_context_parallel_size", "-pcp": "prefill_context_parallel_size", "-O": "optimization_level"},
    **{"-dpa": "data_parallel_address", "-dpb": "data_parallel_backend", "-dpe": "data_parallel_external_lb"},
    **{"-dph": "data_parallel_hybrid_lb", "-dpl": "data_parallel_size_local", "-dpn": "data_parallel_rank"},
    **{"-dpm": "data_parallel_multi_port_external_lb", "-dpp": "data_parallel_rpc_port"},
    **{"-dpr": "data_parallel_start_rank"},
}

_IDLE_VALUES = {  # of our own settings: vLLM's ways to leave the choice to the engine, or to read the same files faster
    "block_size": "1 2 4 8",
    "load_format": "fastsafetensors hf instanttensor mistral pt runai_streamer",
    "max_model_len": "-1 auto",
    "model_impl": "vllm",
}
_OTHER_FP8_CACHES = ("fp8_e5m2", "fp8_ds_mla", "fp8_inc")


def translate(given: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """Halimede's settings for these arguments, and the names of those that have no effect. Raises LoadError."""
    settings = {name: value for name, value in given.items() if name not in ARGUMENTS}
    idle = [name for name, values in _IDLE_VALUES.items() if str(settings.get(name)) in values.split()]
    for name in idle:
        del settings[name]
    for name, value in given.items():
        if (argument := ARGUMENTS.get(name)) is None or value is None:
            continue
        follows = name == "headless" and str(given.get("node_rank") or 0) != "0"  # such a node has no APIs anyway
        if (
            argument.missing
            and not follows
            and value not in (False, [], {})
            and str(value).lower() not in argument.idle
        ):
            raise LoadError(f"{name}: Halimede lacks {argument.missing}")
        changes = argument.becomes(value) if argument.becomes else {}
        idle += [] if changes else [name]
        for setting, change in changes.items():
            earlier = json_or_text(settings.get(setting))
            settings[setting] = earlier | change if isinstance(earlier, dict) and isinstance(change, dict) else change

    if (cache := settings.get("kv_cache_dtype")) in ("fp8_e4m3", *_OTHER_FP8_CACHES):
        idle += [f"kv_cache_dtype {cache} (the cache is fp8, which is as small)"] * (cache in _OTHER_FP8_CACHES)
        settings["kv_cache_dtype"] = "fp8"
    if isinstance(names := settings.get("served_model_name"), list | tuple) and names:
        settings |= {"served_model_name": names[0], "served_model_aliases": names[1:]}
    if isinstance(limits := json_or_text(settings.get("limit_mm_per_prompt")), dict) and limits.get("audio"):
        idle.append("limit_mm_per_prompt.audio")
    return settings, idle
