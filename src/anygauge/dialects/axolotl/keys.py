"""The keys of Axolotl 0.4 to 0.18. Many are its own names for those of transformers, PEFT and TRL."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from anygauge.dialects.hf_trainer.keys import TRAINER_KEYS
from anygauge.dialects.hf_trainer.lora import LORA_KEYS
from anygauge.dialects.rules import Renamed, changed, differs, into, no_effect, refused, table, to, with_defaults
from anygauge.dialects.trl.methods import KEYS_OF, METHOD_KEYS

# It does not read the names on the right.
OWN_NAMES = {
    "micro_batch_size": "per_device_train_batch_size",
    "num_epochs": "num_train_epochs",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
    "peft_use_rslora": "use_rslora",
    "rl_beta": "beta",
}
_ALSO = {
    "wandb_name": "run_name",
    "peft_use_dora": "use_dora",
    "orpo_alpha": "beta",
    "dpo_beta": "beta",
    "dpo_loss_type": "loss_type",
    "dpo_loss_weights": "loss_weights",
    "dpo_label_smoothing": "label_smoothing",
    "dpo_use_weighting": "use_weighting",
    "kto_desirable_weight": "desirable_weight",
    "kto_undesirable_weight": "undesirable_weight",
    "noisy_embedding_alpha": "neftune_noise_alpha",
    "sequence_parallel_degree": "context_parallel_size",
    "model_revision": "revision_of_model",
    "model_config": "overrides_of_model_config",
    "trl.chat_template_kwargs.enable_thinking": "chat_template_kwargs.enable_thinking",
} | {f"trl.{key}": key for key in KEYS_OF["grpo"]}

# With these kernels, a micro-batch is one long pack.
ATTENTION_SWITCHES = ("flash_attention", "xformers_attention", "flex_attention", "sage_attention")

_MODEL = table(
    {
        "base_model": to("model.source", str),
        "base_model_config": into("model.source", str),
        "revision_of_model": to("model.revision", str),
        "tokenizer_config": to("model.tokenizer", str),
        "overrides_of_model_config": into("model.overrides", dict[str, Any]),
        "reinit_weights": into("model.init", bool),
        "plugins": into("the kernels are ours", list[str]),
        "tokens": into("model.added_tokens", Any),
        "special_tokens.additional_special_tokens": into("model.added_tokens", Any),
        "special_tokens.eos_token": to("data.eos_token", str),
        "bfloat16": into("train.precision", bool),
        "float16": into("train.precision", bool),
        "attn_implementation": into("data.pack_factor", Any),
        **dict.fromkeys(ATTENTION_SWITCHES, into("data.pack_factor", Any)),
        "fp8": into("train.precision", bool),
        "adapter": into("lora", Any),
        "lora_model_dir": into("lora.adapter", str),
        "lora_target_linear": into("lora.targets", bool),
        "loraplus_lr_ratio": into("optimizer.param_groups", NonNegativeFloat),
        "unfrozen_parameters": into("optimizer.param_groups", list[str]),
    },
    differs("the tokenizer keeps its own. Remove it if that is the same", "special_tokens.bos_token", "<s>"),
    changed("the tables grow only as far as new tokens need", "resize_token_embeddings_to_32x"),
    changed("routed experts are quantised whenever the other projections are", "quantize_moe_experts", True),
    differs("the model's tokenizer.json and Jinja template are used", "tokenizer_use_mistral_common"),
    refused("training on images, video or audio", "processor_type skip_prepare_dataset image_size role_boundaries"),
    refused("a base model in GPTQ", "gptq"),
    refused("quantisation-aware training", "qat quantization use_onebitllms nvfp4_merge_aware"),
    refused("splitting Llama 4's experts into modules", "llama4_linearized_experts"),
    refused("LoftQ", "peft"),
    refused("another start than LoRA's usual", "peft_init_lora_weights", True),
    refused(
        "LoRA that differs between layers",
        "peft_layers_to_transform peft_layer_replication lora_rank_pattern lora_alpha_pattern lora_exclude_modules",
    ),
    refused("this way of training the tables", "peft_trainable_token_indices peft_ensure_weight_tying"),
    refused("changing the tokenizer's tokens", "added_tokens_overrides fix_untrained_tokens shrink_embeddings"),
    refused("another attention", "s2_attention scaling_softmax use_pose"),
    refused("a setting of the config (give it in overrides_of_model_config)", "rope_scaling model_kwargs"),
    refused("merging (use anygauge export)", "merge_lora"),
    no_effect("nothing is padded, and no text is unknown", "special_tokens.pad_token special_tokens.unk_token"),
    no_effect("no code from a model is ever run", "trust_remote_code"),
    no_effect(
        "the model's own files say what it is",
        """model_type type_of_model cls_model_config tokenizer_type tokenizer_use_fast tokenizer_legacy num_labels
        is_*_derived_model base_model_ignore_patterns lora_fan_in_fan_out model_quantization_config
        model_quantization_config_kwargs bnb_config_kwargs.bnb_4bit_use_double_quant
        bnb_config_kwargs.llm_int8_has_fp16_weight tokenizer_save_jinja_files freeze_mm_modules""",
    ),
    no_effect(
        "kernels, recomputation and loading are ours",
        """sdp_attention eager_attention flash_optimum flash_attn_* flex_attn_compile_kwargs sdpa_varlen
        gemma4_hybrid_attn_impl large_head_attention experts_implementation use_kernels use_scattermoe use_sonicmoe
        dsv4_* use_dsv4_kernels use_glm_dsa_kernels liger_rope liger_rms_norm liger_rms_norm_gated liger_layer_norm
        liger_swiglu liger_glu_activation liger_cross_entropy liger_fused_linear_cross_entropy cut_cross_entropy
        chunked_cross_entropy* lora_*_kernel unsloth_* tiled_mlp* torch_compile_options activation_offloading
        layer_offloading selective_checkpointing low_cpu_mem_usage experimental_skip_move_to_device device_map
        max_memory gpu_memory_limit lora_on_cpu qlora_sharded_model_loading gc_steps gc_collect_steps fp32_norms
        embeddings_skip_upcast peft_autocast_adapter_dtype fp8_enable_fsdp_float8_all_gather torchdistx_path
        dpo_use_liger_kernel dpo_padding_free eval_batch_size deepcompile vllm strict fused_attn_kernel""",
    ),
    no_effect(
        "it belongs to a method that this job does not use",
        """gptq_* relora_* lisa_step_interval lisa_layers_attribute jagged_restart_*_steps eaft_* loraplus_lr_embedding
        peft_layers_pattern mean_resizing_embeddings merge_method qgalore_* dion_* pose_* scaling_softmax_*""",
    ),
)

_DATA = table(
    {
        "datasets": into("data.train", Any),
        "test_datasets": into("data.val", Any),
        "val_set_size": into("data.val_size", NonNegativeFloat, 0),
        "sequence_len": to("data.seq_len", PositiveInt, 512),
        "excess_length_strategy": into("data.drop_long_rows", Any, "drop"),
        "sample_packing": into("data.mode", bool),
        "sample_packing_sequentially": into("data.pack_bins", bool),
        "multipack_real_batches": into("data.pack_factor", bool),
        "shuffle_merged_datasets": into("data.val_size", bool, True),
        "eot_tokens": into("data.eot_tokens", Any),
        "train_on_inputs": into("data.train_on", bool),
        "curriculum_sampling": into("data.shuffle", bool),
        "default_system_message": into("data.system, for the type sharegpt", str),
        "chat_template": into("data.template", str),
        "chat_template_jinja": into("data.template", str),
        "chat_template_kwargs.enable_thinking": to("data.thinking", bool),
    },
    changed("the data is fetched and tokenized first, and shuffled as a whole", "streaming"),
    changed("held-out rows have the length of the others", "eval_sequence_len"),
    differs("a pack takes any number of rows", "sample_packing_bin_size", 200),
    refused("pre-training on a stream (use our own keys, and data.mode=windows)", "pretraining_dataset"),
    refused("leaving out rows that are short or repeated", "min_sample_len dataset_exact_deduplication"),
    refused("reading a shard of the data", "dataset_shard_num"),
    no_effect(
        "tokenizing, its cache and padding are ours",
        """dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory num_dataset_shards_to_save
        shuffle_before_merging_datasets pad_to_sequence_len pad_to_multiple_of
        eval_sample_packing sample_packing_group_size sample_packing_mp_start_method
        sample_packing_eff_est batch_flattening total_num_tokens total_supervised_tokens
        streaming_multipack_buffer_size pretrain_multipack_* push_dataset_to_hub hf_use_auth_token max_prompt_len""",
    ),
)

_TRAINING = table(
    {
        "rl": into("train.method", Any),
        "reward_model": into("train.method", bool),
        "batch_size": into("train.batch_size", PositiveInt),
        "evals_per_epoch": into("train.eval_every", NonNegativeFloat),
        "saves_per_epoch": into("checkpoint.every", NonNegativeFloat),
        "early_stopping_patience": into("train.patience", NonNegativeFloat),
        "cosine_min_lr_ratio": into("schedule.min_lr", NonNegativeFloat),
        "embedding_lr": into("optimizer.param_groups", PositiveFloat),
        "embedding_lr_scale": into("optimizer.param_groups", PositiveFloat),
        "wandb_project": into("train.wandb_project", str),
        "tensor_parallel_size": into("train.batch_size", PositiveInt, 1),
        "context_parallel_size": into("train.batch_size", PositiveInt, 1),
        "dp_shard_size": into("train.batch_size", PositiveInt, 1),
        "dp_replicate_size": into("train.batch_size", PositiveInt, 1),
    },
    changed("a high loss does not stop the run", "loss_watchdog_threshold"),
    changed("held-out data gets a loss, and no generated answers", "do_causal_lm_eval do_bench_eval generate_samples"),
    changed("only tensorboard and wandb are written", "use_mlflow use_comet use_trackio use_swanlab use_otel_metrics"),
    changed("it is not used. Set train.profile_steps", "profiler_steps"),
    changed("Ray is not used. Set launch.procs to its number of workers", "use_ray"),
    refused("a process reward model", "process_reward_model"),
    refused("ReLoRA", "relora relora_steps jagged_restart_steps"),
    refused("LISA", "lisa_n_layers"),
    refused("a reweighted loss", "use_eaft liger_use_token_scaling"),
    refused("distillation from stored logits", "kd_trainer"),
    refused("this way of training", "ebft diffusion llmcompressor trainer_cls trl.rollout_func trl.async_prefetch"),
    refused("this shape of the schedule", "lr_quadratic_warmup cosine_constant_lr_ratio"),
    refused("rates by module (use optimizer.param_groups)", "lr_groups"),
    no_effect(
        "the ranks are divided by the `parallel` keys",
        """ddp world_size device fsdp_version fsdp_final_state_dict_type expert_parallel_size
        expert_parallel_num_*_bytes heads_k_stride ring_attn_func ray_* resources_per_worker""",
    ),
    no_effect(
        "the log is ours",
        """use_wandb wandb_run_id wandb_mode wandb_entity wandb_watch wandb_log_model use_tensorboard mlflow_*
        hf_mlflow_log_artifacts comet_* trackio_project_name trackio_run_name swanlab_* otel_* gradio_* include_tkps
        profiler_steps_start loss_watchdog_patience eval_causal_lm_metrics save_first_step dynamic_checkpoint""",
    ),
    no_effect("a run resumes by itself", "auto_resume_from_checkpoints"),
    no_effect(
        "Axolotl does not read it either",
        """eval_table_size eval_max_new_tokens eval_table_max_new_tokens max_packed_sequence_len lora_out_dir adam_eps
        eta_min torch_dtype sample_packing_seq_len_multiplier""",
    ),
)

KEYS = table(
    _MODEL,
    _DATA,
    _TRAINING,
    {ours: Renamed(theirs) for ours, theirs in (OWN_NAMES | _ALSO).items()},
    METHOD_KEYS,
    with_defaults(LORA_KEYS, lora_dropout=0.0),
    with_defaults(
        TRAINER_KEYS,
        output_dir="./model-out",
        learning_rate=None,
        per_device_train_batch_size=1,
        num_train_epochs=1.0,
        lr_scheduler_type="cosine",
        logging_steps=10,
        save_total_limit=4,
    )
    | {"bf16": into("train.precision", Any, "auto")},
)
