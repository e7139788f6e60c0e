"""Every argument that a release of LLaMA-Factory has had."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from anygauge.dialects.hf_trainer.keys import TRAINER_KEYS
from anygauge.dialects.rules import Renamed, Table, changed, into, inverse, no_effect, refused, table, to

_MODEL = table(
    {
        "model_name_or_path": to("model.source", str),
        "model_revision": to("model.revision", str),
        "train_from_scratch": into("model.init", bool),
        "rope_scaling": into("model.overrides.rope_scaling", Any),
        "quantization_bit": into("model.quantization", Any),
        "quantization_method": into("model.quantization", Any, "bnb"),
        "quantization_type": into("model.quantization", Any, "nf4"),
        "pure_bf16": into("train.precision", bool),
        "fp8": into("train.precision", bool),
        "moe_aux_loss_coef": into("train.balance_loss_weight", NonNegativeFloat),
        "add_tokens": into("model.added_tokens", Any),
        "add_special_tokens": into("model.added_tokens", Any),
        "new_special_tokens": Renamed("add_special_tokens"),
        "resize_vocab": into("model.added_tokens", bool),
    },
    changed("the blocks' scales are always quantised too", "double_quantization", True),
    changed("it is not used. Set HF_TOKEN, or run `hf auth login`", "hf_hub_token hf_auth_token"),
    changed("downloads go to Hugging Face's own cache. Set HF_HOME to move it", "cache_dir"),
    refused("starting new tokens from their descriptions", "new_special_tokens_config"),
    refused("splitting special tokens", "split_special_tokens"),
    refused("LongLoRA's shifted attention", "shift_attn"),
    refused("mixture of depths", "mixture_of_depths"),
    refused("training on images", "visual_inputs train_mm_proj_only freeze_language_model"),
    no_effect("no code from a model is ever run", "trust_remote_code"),
    no_effect("the tokenizer is used as it is published", "use_fast_tokenizer padding_side"),
    no_effect("new rows start from the mean of old ones, with no noise", "init_special_tokens"),
    no_effect("models come from a folder or the Hugging Face hub", "use_auth_token ms_hub_token om_hub_token"),
    no_effect(
        "kernels, recomputation and loading are ours",
        """flash_attn use_unsloth use_unsloth_gc enable_liger_kernel use_v1_kernels disable_gradient_checkpointing
        use_reentrant_gc upcast_layernorm upcast_lmhead_output low_cpu_mem_usage offload_folder use_kv_cache
        quantization_device_map compute_dtype model_max_length print_param_status disable_version_checking
        num_hidden_layers fp8_backend fp8_enable_fsdp_float8_all_gather""",
    ),
    no_effect(
        "it is for images, video or audio",
        """freeze_vision_tower freeze_multi_modal_projector image_dir media_dir image_resolution image_max_pixels
        image_min_pixels image_do_pan_and_scan crop_to_patches video_resolution video_max_pixels video_min_pixels
        video_fps video_maxlen use_audio_in_video audio_sampling_rate""",
    ),
)

_DATA = table(
    {
        "dataset": into("data.train", list[str]),
        "eval_dataset": into("data.val", list[str]),
        "dataset_dir": into("data.train", str, "data"),
        "template": to("data.template", str),
        "prompt_template": Renamed("template"),
        "default_system": to("data.system", str),
        "system_prompt": Renamed("default_system"),
        "source_prefix": Renamed("default_system"),
        "enable_thinking": to("data.thinking", bool),
        "cutoff_len": to("data.seq_len", PositiveInt, 2048),
        "max_source_length": into("data.seq_len", PositiveInt, 512),
        "max_target_length": into("data.seq_len", PositiveInt, 512),
        "max_samples": to("data.max_rows", PositiveInt),
        "val_size": into("data.val_size", NonNegativeFloat, 0),
        "dev_ratio": Renamed("val_size"),
        "train_on_prompt": into("data.train_on", bool),
        "mask_history": into("data.train_on", bool),
        "packing": into("data.mode", bool),
        "sft_packing": Renamed("packing"),
        "neat_packing": into("data.mode and data.attend_across_documents", bool),
        "mix_strategy": into("data.weights", Any, "concat"),
        "interleave_probs": into("data.weights", list[PositiveFloat]),
        "disable_shuffling": into("data.shuffle", bool),
        "cache_path": Renamed("tokenized_path"),
    },
    changed("the data is fetched and tokenized first, and shuffled as a whole", "streaming"),
    changed("it is neither read nor written: the data sets are tokenized into our own cache", "tokenized_path"),
    refused("a loss on padding", "ignore_pad_token_for_loss", True),
    refused("a split for all data sets (give it in dataset_info.json)", "split", "train"),
    refused("another tool format than the template's", "tool_format"),
    refused("keeping the reasoning of earlier turns", "preserve_thinking"),
    no_effect(
        "tokenizing and its cache are ours",
        """overwrite_cache preprocessing_num_workers preprocessing_batch_size buffer_size data_shared_file_system
        reserved_label_len""",
    ),
    no_effect("each held-out set always gets its own loss", "eval_on_each_dataset"),
)

DPO_VARIANTS = table(
    refused("a variant of DPO's loss", "pref_ftx pref_bco_weight dpo_label_smoothing ld_alpha"),
    refused("a reference model with adapters of its own", "ref_model_adapters"),
)

FREEZE_KEYS: Table = {
    "freeze_trainable_layers": into("optimizer.param_groups", int, 2),
    "freeze_trainable_modules": into("optimizer.param_groups", list[str], ["all"]),
    "freeze_extra_modules": into("optimizer.param_groups", list[str]),
}
# Those of its Megatron back ends.
MODEL_RANKS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
OF_BRIDGE = "use_packed_sequences mixed_precision megatron_pretrained_checkpoint export_hf_on_finish extra_config"

_METHOD = table(
    {
        "stage": into("data.mode", Any, "sft"),
        "finetuning_type": into("lora", Any, "lora"),
        "lora_rank": to("lora.rank", PositiveInt, 8),
        "lora_alpha": into("lora.alpha", PositiveFloat),
        "lora_dropout": into("lora.dropout", NonNegativeFloat, 0.0),
        "lora_target": into("lora.targets", list[str], ["all"]),
        "additional_target": into("lora.extra_modules", list[str]),
        "use_rslora": into("lora.alpha", bool),
        "adapter_name_or_path": into("lora.adapter", list[str]),
        "checkpoint_dir": Renamed("adapter_name_or_path"),
        "adapter_folder": into("lora.adapter", str),
        "create_new_adapter": into("lora.adapter", bool),
        "resume_lora_training": inverse("create_new_adapter"),
        "neft_alpha": Renamed("neftune_noise_alpha"),
        "use_dft_loss": into("train.loss", bool, False),
        "pref_beta": into("the method's beta", PositiveFloat, 0.1),
        "orpo_beta": Renamed("pref_beta"),
        "pref_loss": into("train.method", Any, "sigmoid"),
        "simpo_gamma": into("train.simpo_gamma", NonNegativeFloat, 0.5),
        "kto_chosen_weight": into("train.kto_weights", NonNegativeFloat, 1.0),
        "kto_rejected_weight": into("train.kto_weights", NonNegativeFloat, 1.0),
        "loraplus_lr_ratio": into("optimizer.param_groups", NonNegativeFloat),
        "use_muon": into("optimizer.kind", bool),
        "early_stopping_steps": into("train.patience", PositiveInt),
        "num_layer_trainable": Renamed("freeze_trainable_layers"),
        "name_module_trainable": Renamed("freeze_trainable_modules"),
        "ref_model": into("train.dpo_reference", str),
        "dpo_ref_model": Renamed("ref_model"),
        "dpo_ref_model_checkpoint": Renamed("ref_model_adapters"),
        "ref_model_checkpoint": Renamed("ref_model_adapters"),
    },
    {f"dpo_{name}": Renamed(f"pref_{name}") for name in ("beta", "loss", "ftx")},
    DPO_VARIANTS,
    FREEZE_KEYS,
    dict.fromkeys((*MODEL_RANKS, "expert_model_parallel_size"), into("train.batch_size", PositiveInt, 1)),
    no_effect("it belongs to Megatron Bridge, which we replace", OF_BRIDGE),
    changed("the adapter's own weights stay in fp32", "lora_bf16_mode"),
    changed("held-out data gets a loss, and no accuracy", "compute_accuracy"),
    changed("it is not used. Set train.profile_steps", "enable_torch_profiler"),
    changed("SwanLab gets nothing", "use_swanlab"),
    refused("DoRA", "use_dora"),
    refused("PiSSA", "pissa_init pissa_convert"),
    changed("KTransformers is not used: the experts stay on the device, and each gets LoRA's pairs", "use_kt"),
    refused("a further expert in place of LoRA", "kt_use_lora_experts kt_config.kt_use_lora_experts"),
    refused("experts in KTransformers' own format", "kt_weight_path kt_config.kt_weight_path"),
    refused("LLaMA Pro", "use_llama_pro"),
    refused("GaLore", "use_galore"),
    refused("APOLLO", "use_apollo"),
    refused("BAdam", "use_badam"),
    refused("Adam-mini", "use_adam_mini"),
    refused("this reweighted loss", "use_asft_loss use_eaft_loss"),
    refused("another engine's layout (use the `parallel` keys)", "use_mca use_megatron_bridge use_hyper_parallel"),
    no_effect("loss.png is always drawn", "plot_loss"),
    no_effect(
        "the log is ours",
        """include_effective_tokens_per_second profile_modules profiler_output_dir profiler_*_steps profiler_repeat
        profiler_record_shapes profiler_profile_memory profiler_with_stack swanlab_*""",
    ),
    no_effect(
        "it belongs to a method that this job does not use",
        """loraplus_lr_embedding pissa_iter module_dropout oft_rank oft_block_size oft_target galore_* apollo_* badam_*
        asft_alpha eaft_alpha ppo_* reward_model reward_model_* ref_model_quantization_bit""",
    ),
    no_effect(
        "it belongs to an engine that we replace",
        """ray_run_name ray_storage_path ray_storage_filesystem ray_num_workers ray_init_kwargs resources_per_worker
        placement_strategy master_addr master_port kt_* cpu_infer chunk_size mode hyper_parallel_args
        hyper_parallel_cp_size virtual_pipeline_model_parallel_size sequence_parallel recompute_granularity
        recompute_method recompute_num_layers account_for_*_in_pipeline_split *_fusion moe_grouped_gemm
        moe_token_dispatcher_type calculate_per_token_loss use_distributed_optimizer overlap_param_gather
        overlap_grad_reduce""",
    ),
)

_AFTER_TRAINING = table(
    {"export_dir": into("the folder to write", str), "infer_dtype": into("--dtype", Any, "auto")},
    changed("nothing is uploaded. Use `hf upload`", "export_hub_model_id"),
    changed("the weights are written as safetensors", "export_legacy_format"),
    refused("GPTQ", "export_quantization_bit"),
    no_effect(
        "an export is written on the host, a tensor at a time",
        """export_size export_device export_quantization_dataset export_quantization_nsamples
        export_quantization_maxlen""",
    ),
    no_effect(
        "it is for generating",
        """do_sample temperature top_p top_k num_beams eval_num_beams max_length max_new_tokens repetition_penalty
        length_penalty skip_special_tokens infer_backend vllm_* sglang_*""",
    ),
    refused("running a benchmark", "task"),
    no_effect("it is for running a benchmark", "task_dir batch_size lang n_shot save_dir download_mode"),
)

KEYS = table(_MODEL, _DATA, _METHOD, _AFTER_TRAINING, TRAINER_KEYS)
