"""The features of Megatron and MindSpeed that we lack, and the keys that only tune them."""

from anygauge.dialects.rules import changed, differs, no_effect, refused, table

# A model that comes from model.source is its config's to describe, so these then count for nothing.
LACKING_LAYERS = table(
    refused(
        "this hybrid of layers",
        """hybrid_attention_ratio hybrid_mlp_ratio mtp_hybrid_override_pattern heterogeneous_layers_config_path
        heterogeneous_layers_config_encoded_json heterogeneous_block_specs""",
    ),
    refused(
        "this kind of attention",
        """use_moba_attn kv_compress qk_l2_norm softmax_scale share_kvstates next_tockens""",
    ),
    refused("sharing keys between layers", "cla_share_factor", 1),
    refused("ALiBi", "alibi_fusion_attn_type"),
    refused("this kind of RoPE", "no_rope_freq mrope_section"),
    refused("this activation", "swiglu_limit"),
    refused(
        "this placing of norms and residuals",
        "apply_residual_connection_post_layernorm no_post_layer_norm enable_mhc enable_mhc_connections",
    ),
    refused("scaling the embeddings, layers or logits", "scale_emb scale_depth dim_model_base"),
    refused("Mamba with a part that is an MLP", "mamba_d_ssm"),
    refused("a bias on the head", "add_output_layer_bias"),
    refused("this kind of routing", "moe_apply_probs_on_input n_hash_layers"),
)

LACKING = table(
    LACKING_LAYERS,
    changed("trained weights are stored in fp32 and gathered in bf16", "fp8_param fp8_param_gather"),
    refused("FP4", "fp4 fp4_format fp4_param fp4_param_gather"),
    refused(
        "quantised training",
        "te_precision_config_file quant_recipe use_kitchen kitchen_config_file kitchen_recipe_number qat_scheme",
    ),
    refused("distillation", "qad_enable logits_load_dir logits_save_dir"),
    refused("reinforcement learning", "perform_rl_step"),
    refused("filling in the middle", "fim_data"),
    refused("a blend that changes during the run", "phase_transition_iterations"),
    refused("a file of steps to skip", "result_rejected_tracker_filename"),
    refused("a run that trains nothing", "skip_train freeze_all_layers ckpt_convert_format fake_process_group"),
    refused("an external data loader", "dataloader_type", "single", "cyclic"),
    refused("an average of the weights", "use_ema"),
    refused("Retro", "retro_add_retriever retro_project_dir retro_workdir"),
    refused("a vision model", "vision_pretraining dist_train"),
    refused("an encoder", "decoder_num_layers encoder_pipeline_model_parallel_size pipeline_model_parallel_split_rank"),
    refused("clipping the attention's logits", "qk_clip"),
    refused("muP", "use_mup"),
    refused(
        "this way of drawing weights",
        """init_method init_method_xavier_uniform output_layer_init_method embedding_init_method
        embedding_init_method_std data_parallel_random_init""",
    ),
    refused("this way of dropping tokens", "moe_token_dropping moe_expert_rank_capacity_factor"),
    refused("DeepSpeed's mixture of experts", "moe_model_type", "megatron_moe"),
    refused("noise in the router", "moe_input_jitter_eps noisy_gate_policy"),
    refused("this loss on the router", "moe_device_level_aux_loss_coeff moe_comm_aux_loss_coeff"),
    refused("forcing an uneven load on the experts", "moe_router_force_biased"),
    refused("this kind of routing", "moe_use_sinkhorn moe_router_topk_limited_devices moe_enable_routing_replay"),
    refused("making experts from a dense model", "moe_use_upcycling"),
    refused("this kind of multi-token prediction", "mtp_detach_heads mtp_hsm"),
    differs("attention sees every earlier token. For a window, set window_size", "pre_tockens", 65536),
    no_effect("it says how a kernel is given the mask, which is causal", "attention_mask_type cp_attention_mask_type"),
    differs("the load is balanced within each example", "use_global_aux_loss"),
    changed("the batch size stays whole on any number of ranks", "decrease_batch_size_if_needed"),
    changed("no faults are injected", "error_injection_rate"),
    no_effect(
        "it only tunes quantised training, and FP8 has one recipe here",
        """fp8_recipe fp8_margin fp8_interval fp8_amax_history_len fp8_amax_compute_algo fp8_wgrad fp8_output_proj
        fp8_dot_product_attention fp8_multi_head_attention fp8_quantizer_factory fp8_reuse_quantized_weight fp4_recipe
        fp4_quantizer_factory activation_func_fp8_input_store first_last_layers_bf16 num_layers_at_start_in_bf16
        num_layers_at_end_in_bf16 tp_only_amax_red keep_fp8_transpose_cache* reuse_grad_buf_for_mxfp8_param_ag
        use_gmm_fp8 use_kitchen_attention kitchen_attention_backend qat_quant_block_size scale_fmt
        moe_router_padding_for_* te_comparison_with_* te_gmm_mode""",
    ),
    no_effect(
        "it only tunes a feature that is off",
        """sgd_momentum lion_* ema_decay start_weight_decay end_weight_decay rl_* grpo_* langrl_* refit_method
        logits_save_* logits_load_* qad_teacher_load kl_temperature kl_loss_* lu_lora_lr* fim_rate fim_spm_rate
        fim_split_sample fim_fragment_rate fim_no_prefix fim_*_token relative_attention_* square_alibi_mask fill_neg_inf
        alibi_diagonal_opposite yarn_correction_range_round_to_int
        qk_clip_alpha qk_clip_threshold mup_* mhc_* hc_* use_triton_mhc use_fused_mhc
        experimental_attention_variant_loss_scale_func o_groups
        o_lora_rank sliding_window_size compress_ratios compress_rope_theta original_seq_len rope_theta rope_factor
        max_batch_size moba_* use_triton_swiglu_limit gdp_* mamba_*
        moe_train_capacity_factor moe_no_drop moe_dynamic_padding use_rts expert_interval
        enable_token_rearrange_opt input_jitter moe_router_quantile_balancing_ema moe_upcycling_granularity
        shared_expert_gate_output_dimension mtp_spec error_injection_type fault_injector_* retro_* sample_rate
        encoder_tensor_model_parallel_size""",
    ),
    no_effect(
        "it chooses a kernel, the rounding or the order of an indexer's channels",
        """use_dsa_absorb dsa_kernel_backend dsa_indexer_k_norm_fp32 dsa_indexer_rope_interleaved
        dsa_indexer_rotate_activation use_sparse_flash_attn no_use_sparse_c8_indexer
        use_triton_gdn use_mamba_mem_eff_path disable_mamba_mem_eff_path""",
    ),
)
