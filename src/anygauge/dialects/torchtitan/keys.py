"""Every key of torchtitan from 0.1 to August 2026 and of torchtitan-npu, with the defaults of 0.2.2."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from anygauge.dialects.rules import Renamed, Table, changed, differs, into, no_effect, refused, table, to
from anygauge.job.section import Ranks

_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=1, le=2**40)]
_CountOrOpen = Annotated[int, Field(ge=-1, le=2**40)]  # -1 leaves it open


def _in(section: str, names: str) -> str:
    return " ".join(f"{section}.{name}" for name in names.split())


_MAPPED: Table = {
    "job.dump_folder": to("output", str, "./outputs"),
    "metrics.log_freq": to("train.log_every", _Count, 10),
    "debug.seed": to("train.seed", NonNegativeInt),
    "model.name": into("model.source", str, "llama3"),
    "model.flavor": into("model.source, model.overrides", str, "debugmodel"),
    "model.hf_assets_path": into("model.tokenizer", str, "./tests/assets/tokenizer"),
    "model.tokenizer_path": into("model.tokenizer", str),
    "hf_transformers.model": into("model.source", str),
    "model.converters": into("train.precision, lora", list[str], ()),
    "optimizer.name": into("optimizer", str, "AdamW"),
    "optimizer.lr": to("optimizer.lr", NonNegativeFloat, 8e-4),
    "optimizer.beta1": into("optimizer.betas", float, 0.9),
    "optimizer.beta2": into("optimizer.betas", float, 0.95),
    "optimizer.eps": to("optimizer.eps", PositiveFloat, 1e-8),
    "optimizer.weight_decay": to("optimizer.weight_decay", NonNegativeFloat, 0.1),
    "optimizer.early_step_in_backward": into("optimizer.clip_norm, since it rules out clipping", bool, False),
    "optimizer.swap_optimizer": into("parallel.offload_optimizer", bool, False),
    "optimizer.virtual_optimizer": into("parallel.offload_optimizer", bool, False),
    "lr_scheduler.warmup_steps": into(
        "schedule.warmup_steps, which leaves out the step at the peak", NonNegativeInt, 200
    ),
    "lr_scheduler.total_steps": into("schedule.end_step", _Count),
    "lr_scheduler.decay_ratio": into("schedule.decay_steps", _Share),
    "lr_scheduler.decay_type": into("schedule.shape", str, "linear"),
    "lr_scheduler.min_lr_factor": into("schedule.min_lr", _Share, 0.0),
    "training.dataset": into("data.train", str, "c4_test"),
    "training.dataset_path": into("data.train", str),
    "training.local_batch_size": into("train.batch_size", _Count, 8),
    "training.global_batch_size": into("train.batch_size", _CountOrOpen, -1),
    "training.seq_len": to("data.seq_len", _Count, 2048),
    "training.max_norm": to("optimizer.clip_norm", PositiveFloat, 1.0),
    "training.steps": to("train.steps", _Count, 10_000),
    "training.enable_cpu_offload": into("parallel.offload_optimizer", bool, False),
    "training.mixed_precision_param": into("train.precision", str, "bfloat16"),
    "training.num_mtp_modules": into("model.overrides.num_nextn_predict_layers", NonNegativeInt, 0),
    "training.mtp_loss_weight": into("train.mtp_weight", NonNegativeFloat, 0.3),
    "parallelism.data_parallel_replicate_degree": into("parallel.replicate", Ranks, 1),
    "parallelism.data_parallel_shard_degree": into("parallel.shard", _CountOrOpen, -1),
    "parallelism.tensor_parallel_degree": into("parallel.tensor, parallel.sequence", Ranks, 1),
    "parallelism.context_parallel_degree": into("parallel.ring or parallel.ulysses", Ranks, 1),
    "parallelism.enable_custom_context_parallel": into("parallel.ulysses, in place of parallel.ring", bool, False),
    "parallelism.expert_parallel_degree": into("parallel.expert", Ranks, 1),
    "parallelism.expert_tensor_parallel_degree": into("the fewest ranks, though no expert is cut", Ranks, 1),
    "parallelism.pipeline_parallel_degree": into("parallel.pipeline", Ranks, 1),
    "parallelism.pipeline_parallel_schedule": into("parallel.pipeline_schedule", str, "1F1B"),
    "parallelism.pipeline_parallel_layers_per_stage": into("parallel.stage_layers", _Count),
    "parallelism.pipeline_parallel_first_stage_less_layers": into("parallel.stage_layers", NonNegativeInt, 1),
    "parallelism.pipeline_parallel_last_stage_less_layers": into("parallel.stage_layers", NonNegativeInt, 1),
    "parallelism.module_fqns_per_model_part": into("parallel.stage_layers", list[list[str]]),
    "parallelism.pipeline_parallel_split_points": into("parallel.stage_layers", list[str]),
    "checkpoint.enable": into("checkpoint.every", bool, False),
    "checkpoint.interval": into("checkpoint.every", _Count, 500),
    "checkpoint.keep_latest_k": into("checkpoint.keep", NonNegativeInt, 10),
    "checkpoint.initial_load_path": into("model.source", str),
    "checkpoint.initial_load_in_hf": into("model.init", bool, False),
    "validation.enable": into("data.val", bool, False),
    "validation.dataset": into("data.val", str, "c4_validation"),
    "validation.dataset_path": into("data.val", str),
    "validation.local_batch_size": into("train.eval_batches", _Count, 8),
    "validation.steps": into("train.eval_batches", _CountOrOpen, -1),
    "validation.seq_len": into("data.seq_len", _Count, 2048),
    "validation.freq": into("train.eval_every", _Count, 10),
    "profiling.enable_profiling": into("train.profile_steps", bool, False),
    "profiling.profile_freq": into("train.profile_steps, for the first ten", _Count, 10),
    "profiling.profile_step_start": into("train.profile_steps", NonNegativeInt, 0),
    "profiling.profile_step_end": into("train.profile_steps", NonNegativeInt, 0),
    "fault_tolerance.enable": into("launch.groups", bool, False),
    "fault_tolerance.group_size": into("launch.groups", NonNegativeInt, 0),
    "fault_tolerance.replica_id": into("launch.group", NonNegativeInt, 0),
    "fault_tolerance.min_replica_size": into("launch.min_groups", Ranks, 1),
    "comm.mode": into("whether this is a dry run", str, "default"),
}

# Those that came with the Python configs. Some are no keys of torchtitan's, and stand for a class or a function there.
_OF_PYTHON_CONFIGS = table(
    {
        "version": into("the flavours and the windows, as torchtitan had them then", str),
        "model_spec.attn_backend": into("data.attend_across_documents", str),
        "model_spec.lora.rank": into("lora.rank", _Count, 8),
        "model_spec.lora.alpha": into("lora.alpha", PositiveFloat, 16.0),
        "model_spec.lora.target_modules": into("lora.targets", list[str]),
        "training.num_tokens_per_microbatch_per_dp_rank": into("train.batch_size", _Count),
        "training.num_tokens_per_train_step": into("train.batch_size", _CountOrOpen, -1),
        "parallelism.num_pp_microbatches": into("train.batch_size", _Count, 1),
        "parallelism.enable_sequence_parallel": into("parallel.sequence", bool, True),
        "dataloader.shuffle": into("data.shuffle", bool, True),
        "dataloader.packing": into("data.mode", str, "ConcatThenSplitPackingConfig"),
        "dataloader.source": into("data.train", Any),
        "dataloader.columns": into("data.columns", Any),
        "validator.dataloader.source": into("data.val", Any),
        "optimizer.param_groups": into("optimizer.param_groups", list[Any]),
        "override.imports": into("nothing", list[str], ()),
    },
    refused("this loss", "loss", "CrossEntropyLoss", "MTPLoss"),
    refused("this tokenizer", "tokenizer", "HuggingFaceTokenizer"),
    refused("dropping tokens", "model_spec.non_blocking_capacity_factor", 1),
    refused("a model that is changed in Python", "model_spec.model"),
    differs("the data starts again at its end", "dataloader.repeat dataloader.infinite", True),
    no_effect("the order of shuffled data is ours", "dataloader.seed dataloader.streaming_shuffle_buffer_size"),
    no_effect("held-out data is read like that for training", "validator.dataloader.*"),
    no_effect(
        "the kernels and the communication are ours",
        "model_spec.pipelining_fn "
        "model_spec.moe_comm_backend model_spec.tp_gemm_backend loss.global_vocab_size training.disable_cuda_graphs "
        + _in("parallelism", "spmd_backend enable_fsdp_symm_mem context_parallel_ptrr_mask_key")
        + " compile.* debug.spmd_typechecking debug.detect_anomaly debug.batch_invariant",
    ),
    no_effect(
        "it is about logs and traces",
        "debug.print_config debug.save_config_file debug.enable_structured_logging profiler.*",
    ),
    no_effect("the text is tokenized once, ahead", "dataloader.num_prefetch_batches dataloader.read_options"),
)
_GROUP = "optimizer.param_groups.0.optimizer_kwargs"
_NEWER_NAMES = {
    "hf_assets_path": "model.hf_assets_path",
    "dump_folder": "job.dump_folder",
    "hf_model": "hf_transformers.model",
    "model_spec.name": "model.name",
    "model_spec.flavor": "model.flavor",
    "model_spec.converters": "model.converters",
    "model_spec.num_mtp_layers": "training.num_mtp_modules",
    "loss.mtp_scale": "training.mtp_loss_weight",
    "training.max_context_length": "training.seq_len",
    **{f"{_GROUP}.{name}": f"optimizer.{name}" for name in ("lr", "eps", "weight_decay")},
    **{f"dataloader.{name}": f"training.{name}" for name in ("dataset", "dataset_path")},
    **{f"validator.dataloader.{name}": f"validation.{name}" for name in ("dataset", "dataset_path")},
    **{f"validator.{name}": f"validation.{name}" for name in ("enable", "freq", "steps")},
    **{
        f"profiler.{name}": f"profiling.{name}"
        for name in ("enable_profiling", "profile_freq", "enable_memory_snapshot")
    },
}

_OLDER_NAMES = {
    "lr_scheduler.lr_min": "lr_scheduler.min_lr_factor",
    "checkpoint.enable_checkpoint": "checkpoint.enable",
    "checkpoint.initial_load_model_weights_only": "checkpoint.initial_load_model_only",
    "checkpoint.last_save_model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.last_save_in_safetensors_format": "checkpoint.last_save_in_hf",
    "validation.enabled": "validation.enable",
    "memory_estimation.enabled": "memory_estimation.enable",
    "training.seed": "debug.seed",
    "training.deterministic": "debug.deterministic",
    "training.debug_moe_force_load_balance": "debug.moe_force_load_balance",
}
_LOADER = _in("dataloader", "num_workers persistent_workers pin_memory prefetch_factor")

KEYS = table(
    _MAPPED,
    _OF_PYTHON_CONFIGS,
    {other: Renamed(usual) for other, usual in (_OLDER_NAMES | _NEWER_NAMES).items()},
    {"debug.moe_force_load_balance": into("train.forced_routing", bool, False)},
    refused("LocalSGD or DiLoCo", "fault_tolerance.semi_sync_method"),
    refused("a seed checkpoint, which no layout needs here,", "checkpoint.create_seed_checkpoint"),
    differs("no code is imported, so whatever it alters is not altered", "experimental.custom_import"),
    changed("weights and the optimizer's state stay in fp32", "training.dtype", "float32"),
    changed("gradients are summed in fp32", "training.mixed_precision_reduce", "float32"),
    {"metrics.enable_wandb": into("train.wandb_project", bool)},
    changed("no snapshot is taken", "profiling.enable_memory_snapshot"),
    changed("nothing is estimated. Use anygauge plan", "memory_estimation.enable"),
    changed("runs are not bit for bit the same on an accelerator", "debug.deterministic"),
    changed("model/ is in fp32. Use anygauge export --dtype", "checkpoint.export_dtype", "float32"),
    differs("a run resumes from its latest checkpoint", "checkpoint.load_step", -1),
    differs("a run resumes with all of its state", "checkpoint.exclude_from_loading"),
    changed("checkpoints are saved all the same", "checkpoint.load_only"),
    changed("the first checkpoint comes after the interval", "checkpoint.enable_first_step_checkpoint"),
    differs("only weights are loaded, and the optimizer starts anew", "checkpoint.initial_load_model_only", True),
    no_effect(
        "no code is imported. The keys of torchtitan-npu and of fault tolerance are known",
        "job.custom_config_module experimental.custom_args_module",
    ),
    no_effect(
        "the run folder has job.yaml, metrics.jsonl, tensorboard/ and each rank's log",
        _in("job", "description print_config print_args save_config_file use_for_integration_test")
        + " model.print_after_conversion "
        + _in("metrics", "enable_tensorboard disable_color_printing save_tb_folder save_for_all_ranks"),
    ),
    no_effect(
        "every rank writes its traces into traces/",
        _in(
            "profiling",
            """save_traces_folder save_memory_snapshot_folder profiler_active profiler_warmup profile_ranks
            profile_record_shapes profile_with_memory profile_with_stack enable_online_parse""",
        ),
    ),
    no_effect(
        "checkpoints/ has every state in our own format, and model/ is a Hugging Face model",
        _in(
            "checkpoint",
            """folder last_save_model_only last_save_in_hf async_mode enable_ft_dataloader_checkpoints sync_files
            drop_page_cache_after_save empty_cache_after_save""",
        ),
    ),
    no_effect("FP8 weights are recognised by their config", "checkpoint.initial_load_in_hf_quantized"),
    no_effect(
        "what is recomputed follows from the memory, or from parallel.recompute",
        _in(
            "activation_checkpoint",
            """mode selective_ac_option per_op_sac_force_recompute_mm_shapes_by_fqns early_stop memory_budget
            visualize_memory_budget_pareto preserve_rng_state determinism_check debug""",
        ),
    ),
    no_effect(
        "the kernels are our own, and nothing is compiled",
        """compile.enable compile.components compile.backend training.compile optimizer.implementation
        parallelism.enable_compiled_autograd debug.deterministic_warn_only""",
    ),
    no_effect(
        "micro-batches and communication are ours",
        _in(
            "parallelism",
            """fsdp_reshard_after_forward disable_loss_parallel enable_async_tensor_parallel
            pipeline_parallel_schedule_csv pipeline_parallel_microbatch_size pipeline_parallel_expert_parallel_overlap
            context_parallel_load_balancer context_parallel_rotate_method custom_context_parallel_path
            expert_parallel_comm_backend""",
        )
        + " fault_tolerance.process_group "
        + _in("comm", "trace_buf_size save_traces_folder save_traces_file_prefix"),
    ),
    no_effect(
        "the time limits are launch.timeout and launch.group_timeout",
        "comm.init_timeout_seconds comm.train_timeout_seconds fault_tolerance.process_group_timeout_ms",
    ),
    no_effect(
        "memory is managed our own way",
        "training.gc_freq training.gc_debug training.torch_npu_memory_ratio memory_estimation.disable_fake_mode "
        + _in("optimizer", "swap_optimizer_times virtual_optimizer_size"),
    ),
    no_effect(
        "the text is tokenized once, ahead", f"{_in('training', _LOADER)} {_in('validation', _LOADER)} {_LOADER}"
    ),
    no_effect("model.converters turns FP8 on, which has one recipe here", "quantize.* float8.* mx.*"),
    no_effect(
        "only Muon reads it",
        _in("optimizer", "muon_* extra_param_group_split_rules virtual_allocator swap_merge_buckets"),
    ),
    no_effect(
        "only LocalSGD and DiLoCo read it",
        _in(
            "fault_tolerance",
            """sync_steps should_quantize fragment_sync_delay fragment_update_alpha module_fqns_per_model_fragment
            num_fragments""",
        ),
    ),
)


def keys_in(section: str) -> list[str]:
    return [key for key in KEYS if key.startswith(section)]
