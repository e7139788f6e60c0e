"""The optimizer, the rate at each step, checkpoints and traces."""

from anygauge.dialects.reading import Reading
from anygauge.dialects.torchtitan.keys import keys_in
from anygauge.dialects.torchtitan.model import asks_for_fp8

_PRECISIONS = {"bfloat16": "bf16", "float32": "fp32"}
_SHAPES = {shape: shape for shape in ("linear", "sqrt", "cosine")}
_MOST_TRACES = 10


def read_training(reading: Reading) -> None:
    if reading["metrics.enable_wandb"]:
        reading.settings["train.wandb_project"] = reading.around.environment.get("WANDB_PROJECT") or "torchtitan"
    precision = reading.choose("training.mixed_precision_param", _PRECISIONS)
    reading.settings["train.precision"] = "fp8" if asks_for_fp8(reading) else precision
    if asks_for_fp8(reading) and precision == "fp32":
        reading.change("training.mixed_precision_param", "beside FP8, all else is in bf16")
    _read_optimizer(reading)
    _read_schedule(reading)
    _read_checkpoints(reading)
    _read_profiling(reading)


def _read_optimizer(reading: Reading) -> None:
    if reading.choose("optimizer.name", {"AdamW": False, "Adam": True}) and reading["optimizer.weight_decay"]:
        reading.refuse("optimizer.name", "Adam's L2 penalty is not supported. Use AdamW, or no weight decay")
    reading.settings["optimizer.betas"] = [reading["optimizer.beta1"], reading["optimizer.beta2"]]
    reading.settings["optimizer.decay_norms"] = True
    if reading["optimizer.early_step_in_backward"]:
        reading.settings["optimizer.clip_norm"] = 0


def _read_schedule(reading: Reading) -> None:
    steps, ratio, floor = (
        reading["training.steps"],
        reading["lr_scheduler.decay_ratio"],
        reading["lr_scheduler.min_lr_factor"],
    )
    end, reading.found.schedule_by_length = reading["lr_scheduler.total_steps"] or steps, True
    warmup = min(reading["lr_scheduler.warmup_steps"], end)
    decay = end - warmup if ratio is None else min(round(end * ratio), end - warmup)
    shape = reading.choose("lr_scheduler.decay_type", _SHAPES)
    # torchtitan's last step of warm-up is already at the peak.
    reading.settings |= {"schedule.warmup_steps": max(warmup - 1, 0), "schedule.warmup_from_zero": False}
    if not decay or floor == 1:
        reading.settings["schedule.shape"] = "constant"
        return
    peak = reading["optimizer.lr"]
    other_span = reading.overridden("schedule.warmup_steps", "schedule.warmup_ratio", "train.epochs", "train.examples")
    reading.settings |= {
        "schedule.shape": shape,
        "schedule.decay_steps": None if ratio is None and other_span else decay,
        "schedule.end_step": None if end == steps else end,
        "schedule.min_lr": min(peak, float(f"{peak * floor:.14g}")),  # 2.2e-05, not 2.2000000000000003e-05
    }
    if steps > end + 1:
        reading.differ("lr_scheduler.total_steps", "after these steps the rate stays at its floor")


def _read_checkpoints(reading: Reading) -> None:
    if reading["checkpoint.enable"]:
        reading.settings["checkpoint.every"] = reading["checkpoint.interval"]
        reading.settings["checkpoint.keep"] = reading["checkpoint.keep_latest_k"] or "all"
        reading.change("checkpoint.enable", "checkpoints have our own format, so none of torchtitan's is resumed")
    else:
        reading.pass_over("checkpoint.enable is false, so torchtitan ignores it too", *keys_in("checkpoint."))
        reading.change(
            "checkpoint.enable",
            "the last step is saved all the same, and the same command resumes. --overwrite starts again",
        )


def _read_profiling(reading: Reading) -> None:
    if not reading["profiling.enable_profiling"]:
        return reading.pass_over("profiling is off", *keys_in("profiling.profile_"))
    start, end, every = (reading[f"profiling.profile_{name}"] for name in ("step_start", "step_end", "freq"))
    traced = range(start, end) if start and end else range(every, reading["training.steps"] + 1, every)
    reading.settings["train.profile_steps"] = list(traced[:_MOST_TRACES])
    return None
