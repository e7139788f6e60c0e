"""The keys that leave the trained weights as they are, but for rounding."""

from anygauge.dialects.rules import no_effect, table

INERT = table(
    no_effect(
        "we choose the kernels",
        """transformer_impl use_legacy_models use_mcore_models ai_framework attention_backend use_flash_attn
        flash_attention_version use_fusion_attn_v2 shape_order sparse_mode masked_softmax_fusion
        scaled_masked_softmax_fusion scaled_upper_triang_masked_softmax_fusion bias_swiglu_fusion bias_dropout_fusion
        bias_activation_fusion apply_rope_fusion no_rope_fusion cross_entropy_loss_fusion cross_entropy_fusion_impl
        persist_layer_norm no_persist_layer_norm memory_efficient_layer_norm gradient_accumulation_fusion
        gemm_gradient_accumulation_fusion gradient_reduce_div_fusion use_fused_* fused_single_qkv_rope
        fused_residual_rmsnorm use_te_activation_func use_transformer_engine_op_fuser te_rng_tracker use_te_rng_tracker
        disable_parameter_transpose_cache disable_jit_fuser jit_compile onnx_safe enable_cuda_graph external_cuda_graph
        cuda_graph_* optimizer_cuda_graph deterministic_mode npu_deterministic use_deter_comp batch_invariant_*
        optimization_level enable_experimental skip_bias_add no_enable_linear_qkv unaligned_linear
        mlp_chunks_for_* loss_compute_mode loss_chunk_size output_layer_slice_num mtp_mem_efficient_logits
        clone_scatter_output_in_embedding create_attention_mask_in_dataloader attention_mask_on_cpu mla_*
        cache_mla_latents enable_mla_absorb padded_base_length moe_grouped_gemm moe_use_legacy_grouped_gemm
        moe_use_grouped_tensor moe_single_grouped_* use_grouped_gemm_for_* moe_permute_fusion* moe_router_fusion
        moe_*_glu_interleave_size moe_pad_expert_input_to_capacity""",
    ),
    no_effect(
        "it changes only the rounding",
        """params_dtype pipeline_dtype enable_autocast autocast_dtype apply_query_key_layer_scaling
        no_query_key_layer_scaling attention_softmax_in_fp32 accumulate_allreduce_grads_in_fp32 fp32_allreduce
        fp16_lm_cross_entropy disable_bf16_reduced_precision_matmul output_logit_dtype main_grads_dtype
        main_params_dtype exp_avg_dtype exp_avg_sq_dtype reuse_fp32_param moe_router_dtype router_gating_in_fp32
        topk_softmax_in_fp32 moe_revert_type_after_topk moe_dispatch_fwd_dtype moe_combine_bwd_dtype
        input_layernorm_in_fp32 rmsnorm_weight_in_fp32 init_norm_weight_in_fp32""",
    ),
    no_effect("fp16 has our own dynamic loss scale", "initial_loss_scale min_loss_scale loss_scale_window hysteresis"),
    no_effect(
        "we schedule the communication",
        """tp_comm_* disable_tp_comm_* async_tensor_model_parallel_allreduce overlap_* no_overlap_p2p_communication
        batch_p2p_comm batch_p2p_sync use_ring_exchange_p2p scatter_gather_tensors_in_pipeline variable_seq_lengths
        deallocate_pipeline_outputs align_grad_reduce align_param_gather delay_grad_reduce delay_param_gather
        delay_wgrad_compute defer_embedding_wgrad_compute wgrad_deferral_limit ddp_* DDP_impl
        no_contiguous_buffers_in_local_ddp param_and_grad_buffer_pad reset_bucket_group_order async_log_allreduce
        distributed_backend pipeline_model_parallel_comm_backend distributed_timeout_* nccl_* use_nccl_ub use_sharp
        sharp_enabled_group symmetric_ar_type disable_symmetric_registration high_priority_* hccl_* aiqos*
        use_gloo_process_groups disable_gloo_process_groups disable_gloo_group create_all_gather_group
        suggested_communication_unit_size use_tp_pp_dp_mapping use_ascend_mc2 use_mc2 use_ascend_coc coc_*
        enable_overlap_* enable_backward_overlap_ag_with_matmul optimize_* use_cp_send_recv_overlap cp_window_size
        megatron_cp_in_bnsd adaptive_cp_* context_parallel_kv_cache_policy context_parallel_cache_interval
        use_ulysses_allgather_kv kv_head_repeat_before_uly_alltoall ampipe_* use_pipe_experts pipe_experts_*
        moe_token_dispatcher_type moe_enable_deepep moe_deepep_num_sms moe_flex_dispatcher_* moe_hybridep_*
        moe_ncclep_zero_copy moe_shared_expert_overlap moe_permutation_async_comm moe_alltoall_* moe_bmm_mc2
        moe_zerc moe_allgather_overlap_comm moe_fb_overlap ep_overlap_early_attn_memory_release""",
    ),
    no_effect(
        "the `parallel` keys give the layout",
        """data_parallel_size transformer_pipeline_model_parallel_size standalone_embedding_stage mtp_standalone
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split pipeline_model_parallel_layout
        pipeline_num_transformer_layers microbatch_group_size_per_* schedules_method dualpipev_dw_detach use_nanopipe*
        use_multiparameter_pipeline_model_parallel layerwise_disaggregated_training automated_pipeline* pp_schedule_list
        optimized_mbs_* mbs_idx save_memory_ratio auto_settings* auto_tuning* auto_parallel target_nnodes prof_file
        data_parallel_sharding_strategy outer_dp_sharding_strategy enable_full_sharding_in_hsdp fsdp_* fsdp2_config_path
        megatron_fsdp_* torch_fsdp2_no_reshard_after_forward use_layer_wise_param_layout layerzero_config gtp_*
        *tensor_parallel_num_weight_shards expert_gtp_weight_remat_size hybrid_context_parallel
        max_seqlen_per_dp_cp_rank use_nd_matmul nd1_dim1_size nd2_dim1_size tp_2d tp_x tp_y moe_extended_tp
        moe_tp_extend_ep balanced_moe_* trans_hot_expert_group_num enable_expert_placement expert_placement_freq
        enable_fine_grained_expert_placement fine_grained_expert_placement_thre eval_micro_batch_size""",
    ),
    no_effect(
        "it changes only the use of memory",
        """recompute_* enable_recompute_layers_per_pp_rank reduce_recompute_for_last_chunk checkpoint_num_layers
        activations_checkpoint_num_layers distribute_saved_activations distribute_checkpointed_activations
        num_microbatches_with_partial_activation_checkpoints adaptive_recompute_* adaptive_memory_optimization
        moe_layer_recompute moe_adaptive_recompute_* moe_zero_memory* moe_unperm2_mem_optim* moe_paged_stash*
        swap_modules swap_layer_input swap_optimizer_times virtual_optimizer compress_activation compress_optimizer
        compress_dense memory_fragmentation cpu_offloading_* _cpu_offloading_context offload_modules
        min_offloaded_tensor_size delay_offload_until_cuda_graph delta_offload_bytes_across_pp_ranks
        activation_offload_fraction fine_grained_offloading_max_inflight_offloads optimizer_offload_fraction
        use_torch_optimizer_for_cpu_offload pin_cpu_grads pin_cpu_params empty_unused_memory_level manual_gc
        manual_gc_interval manual_gc_eval use_cpu_initialization init_model_with_meta_device perform_initialization
        no_initialization lazy_mpu_init""",
    ),
    no_effect(
        "it is about the schedule, the memory or the logs of the zero-bubble fork's pipeline",
        """enable_zb_runtime enable_zero_bubble zero_bubble_* enable_1f1b_v interleave_group_size
        allow_padding_num_layers no_pre_communication_optimization enable_optimizer_post_validation
        enable_exactly_numeric_match cpu_offload offload_chunk_num offload_time offload_overlap_sr
        offload_continuous_buffers measure_activation_memory""",
    ),
    no_effect(
        "the launcher says that",
        "rank local_rank world_size node_rank nnodes nproc_per_node master_addr master_port no_shared_storage",
    ),
    no_effect(
        "Megatron fills it in itself",
        """timers finalize_model_grads_func *grad_scale_func no_sync_func grad_sync_func param_sync_func
        additional_config yaml_cfg""",
    ),
    no_effect(
        "it is about reading or preparing the data",
        """num_workers data_impl dataset_impl mmap_warmup mmap_bin_files data_cache_path s3_cache_path
        object_storage_cache_path enable_msc disable_msc num_dataset_builder_threads data_sharding
        mid_level_dataset_surplus renormalize_blend_weights per_dataset_sequences_path dataloader_fast_cache_load
        dataloader_defer_npy_index_mmap allow_ambiguous_pad_tokens validation_set_names enable_share_memory
        workers n_subs streaming datasets hf_datasets_params split_sentences keep_newlines interleave_probs
        mix_strategy dataset_dir overwrite_cache max_samples cache_dir script_data_dir
        pad_vocab_size_to reward_tokens output_prefix merge_group_keys reasoning_effort drop_thinking
        pad_to_multiple_of full_shuffle_instruction_dataset
        dataset_additional_keys no_pad_to_seq_lengths""",
    ),
    no_effect(
        "the data is already tokens",
        """merge_file tiktoken_* tokenizer_not_use_fast tokenizer_hf_* *tokenizer_sentencepiece_* tokenizer_metadata
        tokenizer_special_tokens tokenizer_padding_side null_tokenizer_* legacy_tokenizer trust_remote_code
        chat_template use_gigatoken""",
    ),
    no_effect(
        "checkpoints are in our format, and the model in Hugging Face's",
        """ckpt_* no_ckpt_* dist_ckpt_* use_dist_ckpt auto_detect_ckpt_format async_save async_strategy async_ckpt_*
        use_persistent_ckpt_worker non_persistent_* replication* no_save_rng save_tokenizer_assets verify_integrity
        strict_fsdp_dtensor_load distrib_optim_fully_reshardable_mem_efficient hetereogenous_dist_checkpoint
        load_model_opt_format load_checkpoint_loosely model_type_hf enable_hf2mg_convert enable_mg2hf_convert
        only_convert_last_checkpoint mg_save_dir hf_save_dir hf_cfg_dir save_layer_by_layer save_lora_to_hf""",
    ),
    no_effect(
        "we handle signals, faults and steps that are not finite",
        """exit_signal* adlr_autoresume* enable_ft_package calc_ft_timeouts ft_num_warmup_iters inprocess_* rerun_mode
        check_for_nan_in_loss_and_grad check_for_spiky_loss check_for_large_grads test_mode train_sync_interval
        check_weight_hash_across_dp_replicas_interval gpu_sniff_test_interval ttp_* enable_high_availability
        enable_hbmfault_repair enable_worker_reboot enable_elastic_training distributed_optimizer_no_replica""",
    ),
    no_effect(
        "it is about logs and profiles",
        """log_* no_log_* logging_level timing_log_* barrier_with_L1_time no_barrier_with_level_1_timing tensorboard_*
        wandb_* enable_one_logger no_one_logger one_logger_* app_tag_* otel_* config_logger_dir straggler_*
        disable_straggler_on_startup run_workload_inspector_server profile_* use_pytorch_profiler pytorch_profiler_*
        record_shapes nvtx_ranges record_memory_history memory_snapshot_path *flight_recorder_* op_cal_tflops
        npu_datadump print_expert_load moe_per_layer_logging moe_routing_trace_* dump_param_to_param_group_map
        save_params_interval save_activations_interval save_tokens_per_expert_interval save_wgrads_interval
        save_dgrads_interval experiment_name""",
    ),
    no_effect(
        "it is for generating text",
        """inference_* no_inference_* max_tokens_to_oom flash_decode use_legacy_static_engine decode_only_cuda_graphs
        enable_chunked_prefill disable_chunked_prefill num_speculative_tokens use_same_sampling_seed_across_dp_ranks
        use_inference_optimized_layers moe_pad_experts_for_cuda_graph_inference task task_data_path top_p top_k
        temperature max_length max_new_tokens greedy hf_chat_template no_chat_template add_eos_token use_kv_cache
        history_turns evaluation_batch_size instruction_template eval_language max_eval_samples broadcast
        alternative_prompt origin_postprocess chain_of_thought""",
    ),
)
