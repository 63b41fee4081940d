"""The rest of `vllm serve`'s flags, by what becomes of them here. foreign.py has those that other engines share."""

TUNING = """
    additional_config all2all_backend api_server_count attention_backend attention_config
    config_format cp_kv_cache_interleave_size cpu_distributed_timeout_seconds cuda_graph_sizes cudagraph_capture_sizes
    data_parallel_backend data_parallel_rpc_port data_parallel_size_local data_parallel_supervisor_port
    dbo_decode_token_threshold dbo_prefill_token_threshold dcp_comm_backend dcp_kv_cache_interleave_size
    decode_context_parallel_size distributed_timeout_seconds dp_supervisor_probe_failure_threshold
    dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval ec_manager_config
    elastic_ep_max_dp_size engram_config eplb_config expert_placement_strategy fault_tolerance_config
    gdn_prefill_backend guided_decoding_backend h11_max_header_count h11_max_incomplete_event_size ignore_patterns
    ir_op_priority kda_decode_backend kda_prefill_backend kernel_config kv_cache_dtype_skip_layers kv_offloading_backend
    kv_offloading_size linear_backend long_prefill_token_threshold mamba_backend mamba_block_size mamba_cache_dtype
    mamba_cache_mode mamba_cache_philox_rounds mamba_config mamba_ssm_cache_dtype mamba_ssu_algorithm master_addr
    master_port max_cudagraph_capture_size max_long_partial_prefills max_num_active_seqs max_num_partial_prefills
    max_num_queued_tokens max_num_scheduled_tokens max_parallel_loading_workers mm_encoder_attn_backend
    mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path
    mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_type mm_processor_device
    mm_shm_cache_max_object_size_mb mm_tensor_ipc model_impl model_loader_extra_config moe_backend
    num_gpu_blocks_override num_scheduler_steps numa_bind_cpus numa_bind_nodes offload_backend offload_num_in_group
    offload_prefetch_step optimization_level performance_mode preemption_mode prefill_context_parallel_size
    prefill_schedule_interval prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit
    pt_load_map_location renderer_num_workers replayssm_buffer_len safetensors_load_strategy
    safetensors_prefetch_block_size safetensors_prefetch_num_threads shm_tensor_arena_slot_mb shm_tensor_arena_slots
    shutdown_timeout sleep_mode_backend sleep_preserve_parameter_names sparse_indexer_topk_backend spec_method
    spec_model spec_tokens stream_interval structured_outputs_config ubatch_size video_pruning_method watchdog_config
    watermark
"""
TUNING_SWITCHES = """
    allow_deprecated_quantization calculate_kv_scales checkpoint_prepare_on_startup dcp_q_replicate disable_cascade_attn
    disable_chunked_mm_input disable_frontend_multiprocessing disable_hybrid_kv_cache_manager
    disable_nccl_for_dp_synchronization enable_batch_sharded_sampling enable_cumem_allocator enable_dbo
    enable_elastic_ep enable_ep_weight_filter enable_eplb enable_extensible_kv_cache enable_fault_tolerance
    enable_flash_late_interaction enable_flashinfer_autotune enable_hc_sp enable_mamba_cache_stochastic_rounding
    enable_mamba_shared_prefix_checkpoint enable_mixed_moe_lora_format enable_moe_shared_loras enable_nccl_comm_suspend
    enable_shm_tensor_arena fail_on_environ_validation interleave_mm_strings kv_sharing_fast_prefill
    long_prefill_token_threshold_adaptive mm_device_do_normalize monokernel numa_bind scheduler_reserve_full_isl
    skip_mm_profiling sleep_mode_offload_cudagraph specialize_active_lora swa_bounded_replay use_fp64_gumbel
    use_replayssm use_tqdm_on_load
"""
REPORTING = """
    collect_detailed_traces custom_histogram_buckets disable_access_log_for_endpoints fingerprint_mode fingerprint_value
    jit_monitor_mode kv_cache_metrics_sample kv_events_config log_config_file logging_config max_log_len
    otlp_traces_endpoint per_request_spec_decode_metrics profiler_config show_hidden_metrics_for_version
"""
REPORTING_SWITCHES = """
    aggregate_engine_logging cudagraph_metrics disable_fastapi_docs disable_uvicorn_access_log
    enable_layerwise_nvtx_tracing enable_log_deltas enable_log_outputs enable_log_requests
    enable_logging_iteration_details enable_mfu_metrics enable_mm_processor_stats enable_offline_docs
    enable_per_request_metrics enable_server_load_tracking enable_tokenizer_info_endpoint jit_monitor_verbose
    kv_cache_metrics log_error_stack ray_workers_use_nsight
"""
# By what vlm does not support. Running on without it would change the answers, or who may ask for them.
REFUSED = {
    "vLLM's plugins": """io_processor_plugin logits_processors middleware model_class_overrides reasoning_parser_plugin
        scheduler_cls tool_parser_plugin tool_server worker_cls worker_extension_cls""",
    "moving caches or weights between servers": "ec_transfer_config kv_transfer_config weight_transfer_config",
    "copies that are started one by one; use dp_size or ray_address": """data_parallel_address data_parallel_rank
        data_parallel_start_rank""",
    "files from another place or revision than the model's": """code_revision hf_config_path model_weights
        tokenizer_revision""",
    "this spelling; use devices": "device_ids",
    "this spelling; set HF_TOKEN": "hf_token",
    "this spelling; use a YAML config's sampling section": "override_generation_config",
    "this spelling; use fps and max_frames": "media_io_kwargs",
    "changing the model": """default_mm_loras diffusion_config lora_target_modules max_lora_cls_labels
        quantization_config rope_scaling rope_theta video_pruning_rate watermark_config""",
    "further outputs": "aux_output_config",
    "offloading weights": "cpu_offload_params offload_group_size offload_params",
    "client certificates or chosen ciphers; use a proxy": "ssl_ca_certs ssl_cert_reqs ssl_ciphers",
}
REFUSED_SWITCHES = {
    "embeddings or tokens in place of a prompt's text": "enable_mm_embeds enable_prompt_embeds tokens_only",
    "further outputs": """enable_return_routed_experts enable_trace_replay return_sampling_mask
        return_tokens_as_token_ids""",
    "copies that are started one by one; use dp_size or ray_address": """data_parallel_external_lb
        data_parallel_hybrid_lb data_parallel_multi_port_external_lb headless mm_encoder_only""",
    "changing the model": "disable_sliding_window",
}
LISTS = """collect_detailed_traces cuda_graph_sizes cudagraph_capture_sizes ignore_patterns kv_cache_dtype_skip_layers
    numa_bind_cpus numa_bind_nodes sleep_preserve_parameter_names"""
