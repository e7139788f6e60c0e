"""DeepSpeed's JSON. Under transformers, `auto` takes the job's value, and any other must agree with it."""

from typing import Any

from anygauge.dialects.dialect import Dialect
from anygauge.dialects.reading import Reading, is_there
from anygauge.dialects.rules import changed, differs, into, no_effect, plain, refused, table, within
from anygauge.job.load import read_document

# The job's key that each must agree with, and the native one.
_SHARED = {
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", "train.batch_size"),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", "train.batch_size"),
    "gradient_clipping": ("max_grad_norm", "optimizer.clip_norm"),
    "optimizer.params.lr": ("learning_rate", "optimizer.lr"),
    "optimizer.params.eps": ("adam_epsilon", "optimizer.eps"),
    "optimizer.params.weight_decay": ("weight_decay", "optimizer.weight_decay"),
    "scheduler.params.warmup_max_lr": ("learning_rate", "optimizer.lr"),
    "fp16.enabled": ("fp16", "train.precision"),
    "bf16.enabled": ("bf16", "train.precision"),
}
# Between them, `auto` shards as little as memory allows.
_STAGES: dict[str, dict[str, Any]] = {"0": {"parallel.shard": 1}, "1": {}, "2": {}, "3": {"parallel.sharding": "full"}}
_SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_OPTIMIZERS = {"AdamW": True, "Adam": True}  # its Adam decays as AdamW does, unless adam_w_mode is off
_ADAM_DEFAULTS = {
    "optimizer.params.lr": 1e-3,
    "optimizer.params.betas": [0.9, 0.999],
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0,
}
_OFFLOADS = ("zero_optimization.offload_optimizer.device", "zero_optimization.cpu_offload")

_KEYS = table(
    {key: into(native, Any) for key, (_, native) in _SHARED.items()},
    dict.fromkeys(_OFFLOADS, into("parallel.offload_optimizer", Any)),
    {
        "train_batch_size": into("train.batch_size", Any),
        "optimizer.type": into("AdamW, with optimizer.decay_norms", Any),
        "optimizer.params.betas": into("optimizer.betas", Any),
        "scheduler.type": into("schedule.shape", Any),
        "scheduler.params.warmup_num_steps": into("schedule.warmup_steps", Any),
        "scheduler.params.total_num_steps": into("train.steps", Any),
        "scheduler.params.cos_min_ratio": into("schedule.min_lr", float, 1e-4),
        "zero_optimization.stage": into("parallel.sharding", Any),
    },
    differs(
        "the warm-up starts at 0, and the fall ends there",
        "scheduler.params.warmup_min_lr scheduler.params.warmup_min_ratio",
        0,
        "auto",
    ),
    changed("the loss scale finds its own level", "fp16.loss_scale"),
    changed("weights and gradients travel unquantised", "zero_optimization.zero_quantized_*"),
    changed("gathered weights stay on the device", "zero_optimization.offload_param.device", "none"),
    refused("weight decay through the gradient", "optimizer.params.adam_w_mode", True),
    refused("this variant of Adam", "optimizer.params.amsgrad"),
    refused("Adam without bias correction", "optimizer.params.bias_correction", True),
    refused("AutoTP (set parallel.tensor and train.batch_size)", "tensor_parallel.autotp_size", 0, 1),
    refused(
        "this way of training",
        """progressive_layer_drop.enabled curriculum_learning.enabled data_efficiency.enabled elasticity.enabled
        quantize_training.enabled compression_training.* sparse_attention.* zero_optimization.zenflow.*""",
    ),
    differs("the warm-up is linear", "scheduler.params.warmup_type", "linear"),
    no_effect("the schedule follows the run's own steps", "scheduler.params.last_batch_iteration"),
    no_effect("the kernels are ours", "optimizer.params.torch_adam optimizer.params.fused optimizer.legacy_fusion"),
    no_effect("it is a comment", "_* comment"),
    no_effect(
        "the loss scale and the types of sums are ours",
        """fp16.auto_cast fp16.initial_scale_power fp16.loss_scale_window fp16.hysteresis fp16.consecutive_hysteresis
        fp16.min_loss_scale fp16.fp16_master_weights_and_grads fp16.opt_level fp16.fp16_opt_level
        bf16.immediate_grad_update bf16.check_grad_overflow bf16.*loss_scale* bf16.initial_scale_power bf16.hysteresis
        amp.* torch_autocast.* data_types.* communication_data_type prescale_gradients
        gradient_predivide_factor fp32_allreduce""",
    ),
    no_effect(
        "FSDP2 moves the weights and gradients",
        """zero_allow_untested_optimizer zero_force_ds_cpu_optimizer sparse_gradients disable_allgather aio.*
        activation_checkpointing.* checkpoint.* compile.* hybrid_engine.* autotuning.* nebula.* graph_harvesting""",
    ),
    within(
        "zero_optimization",
        no_effect(
            "FSDP2 moves the weights and gradients",
            """allgather_partitions allgather_bucket_size overlap_comm reduce_scatter reduce_bucket_size
            contiguous_gradients round_robin_gradients sub_group_size stage3_* offload_optimizer.* offload_param.*
            cpu_offload_* zero_hpz_partition_size mics_* load_from_fp32_weights elastic_checkpoint
            ignore_unused_parameters legacy_stage1 memory_efficient_linear use_multi_rank_bucket_allreduce
            gather_16bit_weights_on_model_save prefetch_bucket_size param_persistence_threshold max_live_parameters
            max_reuse_distance log_trace_cache_warnings""",
        ),
    ),
    no_effect(
        "the log is ours",
        """steps_per_print wall_clock_breakdown memory_breakdown dump_state tensorboard.* wandb.* comet.* csv_monitor.*
        flops_profiler.* comms_logger.* comms_config.* monitor_config.*""",
    ),
)


def open_deepspeed(job: Reading) -> Reading | None:
    named = job["deepspeed"]
    if not plain(named):
        return None
    if not isinstance(named, dict) and not is_there(str(named)):
        job.change("deepspeed", "the file is absent, so what it says of sharding and the optimizer is left out")
        job.found.lacks.append(f"deepspeed: there is no file {named}. Correct the path, or leave the key out.")
        return None
    document = named if isinstance(named, dict) else read_document(str(named))
    return job.side_file(_KEYS, DIALECT.keys_of(document), "deepspeed")


def read_deepspeed(job: Reading, file: Reading, data_ranks: int) -> None:
    per_rank = job["per_device_train_batch_size"] * job["gradient_accumulation_steps"]
    expected = {key: (name, job[name] or 0) for key, (name, _) in _SHARED.items()} | {
        "optimizer.params.betas": ("adam_beta1 and adam_beta2", [job["adam_beta1"], job["adam_beta2"]]),
        "train_batch_size": ("its batch over all ranks", per_rank * data_ranks if job.ranks() else None),
        "scheduler.params.warmup_num_steps": (
            "warmup_steps",
            None if job.settings.get("schedule.warmup_ratio") else job["warmup_steps"],
        ),
        "scheduler.params.total_num_steps": ("max_steps", job.settings.get("train.steps")),
    }
    for key, (name, value) in expected.items():
        native = _SHARED.get(key, ("", ""))[1]
        if (
            _stated(file, key) is not None
            and value is not None
            and _stated(file, key) != value
            and not job.overridden(native)
            and job.settings.get(native) != "auto"
        ):
            file.refuse(key, f'the job has {value} for {name}. Make them agree, or write "auto"')
    if type(total := _stated(file, "train_batch_size")) is int and not job.ranks() and total % per_rank == 0:
        job.batch_by_ranks(per_rank, total // per_rank)
    if not file.has("gradient_clipping") and job["max_grad_norm"]:
        job.differ("max_grad_norm", "it is applied, though the DeepSpeed file has no gradient_clipping")
    for key, default in _ADAM_DEFAULTS.items() if file["optimizer.type"] else ():
        name, value = expected[key]
        scheduled = name == "learning_rate" and file.has("scheduler.params.warmup_max_lr")
        if not file.has(key) and value != default and not scheduled:
            job.differ(name, f"it is applied, where DeepSpeed takes {default} as its file has no {key}")
    _own_settings(file, job["learning_rate"])


def _stated(file: Reading, key: str) -> Any:
    value = file[key]
    return list(map(plain, value)) if isinstance(value, list) else None if plain(value) == "auto" else plain(value)


def _own_settings(file: Reading, peak: Any) -> None:
    if _stated(file, "zero_optimization.stage") is not None:
        file.settings |= file.choose("zero_optimization.stage", _STAGES) or {}
    file.settings["parallel.offload_optimizer"] = any(_stated(file, key) for key in _OFFLOADS) or None
    if file["optimizer.type"]:
        file.settings["optimizer.decay_norms"] = file.choose("optimizer.type", _OPTIMIZERS)
    if file["scheduler.type"]:
        shape = file.settings["schedule.shape"] = file.choose("scheduler.type", _SCHEDULERS)
        has_floor = shape == "cosine" and isinstance(peak, float)
        file.settings["schedule.min_lr"] = peak * file["scheduler.params.cos_min_ratio"] if has_floor else None
        if shape:
            file.differ(
                "scheduler.type",
                f"{shape} as in transformers: the warm-up is linear, and the rate is not a step behind",
            )


def _alone(file: Reading) -> None:
    copied = {key: native for key, (_, native) in _SHARED.items() if native.startswith("optimizer.")}
    copied |= {"optimizer.params.betas": "optimizer.betas", "train_batch_size": "train.batch_size"}
    copied |= {
        "scheduler.params.warmup_num_steps": "schedule.warmup_steps",
        "scheduler.params.total_num_steps": "train.steps",
    }
    file.settings |= {native: _stated(file, key) for key, native in copied.items() if _stated(file, key) is not None}
    file.settings["train.precision"] = next(
        (each for each in ("bf16", "fp16") if _stated(file, f"{each}.enabled")), None
    )
    _own_settings(file, file.settings.get("optimizer.lr"))


def _with_todays_names(document: dict[str, Any]) -> dict[str, Any]:
    return {"bf16" if key == "bfloat16" else key: value for key, value in document.items()}


DIALECT = Dialect("a DeepSpeed config", _KEYS, _alone, rearrange=_with_todays_names, is_job=False)
