"""transformers' TrainingArguments, versions 4.29 to 5."""

from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from anygauge.dialects.rules import Renamed, changed, differs, into, no_effect, refused, table, to

TRAINER_KEYS = table(
    {
        "output_dir": to("output", str, "trainer_output"),
        "do_train": into("the command", bool),
        "do_eval": into("the evaluation after the last step", bool),
        "do_predict": into("the command", bool),
        "per_device_train_batch_size": into("train.batch_size", PositiveInt, 8),
        "per_gpu_train_batch_size": Renamed("per_device_train_batch_size"),
        "gradient_accumulation_steps": into("train.batch_size", PositiveInt, 1),
        "num_train_epochs": to("train.epochs", PositiveFloat, 3.0),
        "max_steps": to("train.steps", int, -1),
        "seed": to("train.seed", NonNegativeInt, 42),
        "learning_rate": to("optimizer.lr", NonNegativeFloat, 5e-5),
        "weight_decay": to("optimizer.weight_decay", NonNegativeFloat, 0.0),
        "adam_beta1": into("optimizer.betas", NonNegativeFloat, 0.9),
        "adam_beta2": into("optimizer.betas", NonNegativeFloat, 0.999),
        "adam_epsilon": to("optimizer.eps", PositiveFloat, 1e-8),
        "max_grad_norm": to("optimizer.clip_norm", NonNegativeFloat, 1.0),
        "optim": into("AdamW", Any, "adamw_torch"),
        "lr_scheduler_type": into("schedule.shape", Any, "linear"),
        "lr_scheduler_kwargs": into("schedule", Any),
        "warmup_steps": into("schedule.warmup_steps, or below 1 schedule.warmup_ratio", NonNegativeFloat, 0),
        "warmup_ratio": into("schedule.warmup_ratio", NonNegativeFloat, 0),
        "bf16": into("train.precision", bool),
        "fp16": into("train.precision", bool),
        "logging_strategy": into("train.log_every", Any, "steps"),
        "logging_steps": into("train.log_every", NonNegativeFloat, 500),
        "eval_strategy": into("train.eval_every", Any, "no"),
        "evaluation_strategy": Renamed("eval_strategy"),
        "eval_steps": into("train.eval_every", NonNegativeFloat),
        "save_strategy": into("checkpoint.every", Any, "steps"),
        "save_steps": into("checkpoint.every", NonNegativeFloat, 500),
        "save_total_limit": into("checkpoint.keep", int),
        "load_best_model_at_end": into("train.keep_best", bool),
        "metric_for_best_model": into("train.keep_best", Any, "loss"),
        "greater_is_better": into("train.keep_best", bool),
        "dataloader_drop_last": into("data.drop_last", bool),
        "average_tokens_across_devices": into("the loss", bool, True),
        "train_sampling_strategy": into("data.shuffle", Any, "random"),
        "resume_from_checkpoint": into("a run resumes by itself", Any),
        "deepspeed": into("the keys of that file", Any),
        "use_cpu": into("launch.device", bool),
        "no_cuda": Renamed("use_cpu"),
        "report_to": into("train.wandb_project, beside tensorboard/", Any),
        "run_name": into("train.wandb_name", Any),
    },
    changed("a run that is there is resumed. --overwrite starts again", "overwrite_output_dir"),
    changed("train.seed fixes the order of the rows too", "data_seed", None),
    differs("a step's rows are drawn at random, as nothing is padded", "group_by_length sortish_sampler"),
    changed("a resume goes on with the rows that come next", "ignore_data_skip"),
    changed("the batch stays, and is cut into micro-batches that fit", "auto_find_batch_size"),
    changed("evaluations start at once", "eval_delay"),
    changed("held-out data gets a loss, and no generated answers", "predict_with_generate"),
    changed("nothing is uploaded. Use `hf upload`", "push_to_hub"),
    changed("it is not used. Set HF_TOKEN, or run `hf auth login`", "hub_token push_to_hub_token"),
    refused("label smoothing", "label_smoothing_factor"),
    refused("NEFTune", "neftune_noise_alpha"),
    refused("Adafactor", "adafactor"),
    refused("an optimizer with further arguments", "optim_args"),
    refused("a layout in accelerate's terms (use the `parallel` keys)", "parallelism_config"),
    no_effect(
        "micro-batches, recomputation and kernels are ours",
        """per_device_eval_batch_size per_gpu_eval_batch_size eval_accumulation_steps gradient_checkpointing
        gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs torch_compile
        torch_compile_backend torch_compile_mode torchdynamo use_liger_kernel liger_kernel_config use_cache tf32
        torch_empty_cache_steps jit_mode_eval use_ipex fp16_opt_level half_precision_backend fp16_backend
        bf16_full_eval fp16_full_eval full_determinism optim_target_modules past_index use_mps_device""",
    ),
    no_effect(
        "the ranks are divided by the `parallel` keys",
        """fsdp fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap sharded_ddp accelerator_config
        local_rank ddp_backend ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
        ddp_static_graph xpu_backend tpu_num_cores tpu_metrics_debug mp_parameters dispatch_batches split_batches
        tp_size ray_scope""",
    ),
    no_effect(
        "batches are built by our own loader",
        """dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names length_column_name""",
    ),
    no_effect(
        "the log is ours",
        """logging_dir logging_first_step logging_nan_inf_filter log_on_each_node log_level log_level_replica
        disable_tqdm project trackio_space_id trackio_bucket_id trackio_static_space_id debug
        skip_memory_metrics include_tokens_per_second include_num_input_tokens_seen""",
    ),
    no_effect(
        "evaluation computes the loss, before the first step too",
        """eval_on_start prediction_loss_only eval_do_concat_batches eval_use_gather_object include_for_metrics
        include_inputs_for_metrics batch_eval_metrics use_legacy_prediction_loop generation_max_length
        generation_num_beams generation_config""",
    ),
    no_effect(
        "a checkpoint is always whole, and in safetensors",
        """save_only_model save_safetensors save_on_each_node enable_jit_checkpoint
        restore_callback_states_from_checkpoint""",
    ),
    no_effect(
        "nothing is uploaded",
        """hub_model_id hub_strategy hub_private_repo hub_always_push hub_revision push_to_hub_model_id
        push_to_hub_organization""",
    ),
)
