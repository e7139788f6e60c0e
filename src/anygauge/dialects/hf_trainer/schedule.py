"""transformers' learning-rate schedules."""

from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Table, into, no_effect, refused, table
from anygauge.job.documents import parse_yaml

_ONE_FALL = refused("more or less than one fall", "num_cycles", 0.5)
# Each type's shape, and the keys of its lr_scheduler_kwargs.
_TYPES: dict[str, tuple[str, Table]] = {
    "linear": ("linear", {}),
    "cosine": ("cosine", _ONE_FALL),
    "cosine_with_restarts": ("cosine", refused("restarting the fall", "num_cycles", 1)),
    "cosine_with_min_lr": (
        "cosine",
        table(_ONE_FALL, dict.fromkeys(("min_lr", "min_lr_rate"), into("schedule.min_lr", NonNegativeFloat))),
    ),
    "polynomial": (
        "linear",
        table({"lr_end": into("schedule.min_lr", NonNegativeFloat, 1e-7)}, refused("a curved fall", "power", 1)),
    ),
    "constant": ("constant", {}),
    "constant_with_warmup": ("constant", {}),
    "inverse_sqrt": ("inverse_sqrt", refused("another time scale than the warm-up", "timescale")),
    "warmup_stable_decay": (
        "cosine",
        table(
            _ONE_FALL,
            {
                "num_stable_steps": into("schedule.end_step", NonNegativeInt),
                "num_decay_steps": into("schedule.decay_steps", PositiveInt),
                "decay_type": into("schedule.shape", Any, "cosine"),
                "min_lr_ratio": into("schedule.min_lr", NonNegativeFloat),
            },
            refused("a curved warm-up", "warmup_type", "linear"),
            no_effect("the run's own length counts", "num_training_steps"),
        ),
    ),
}
_FALLS = {"cosine": "cosine", "linear": "linear", "1-sqrt": "sqrt"}
_TWO_THIRDS = 0.66666666  # just under, as the fraction is rounded up


def read_schedule(job: Reading, only_warmup: bool) -> None:
    """`only_warmup` where a DeepSpeed file has the scheduler."""
    warmup, settings = job["warmup_steps"] or job["warmup_ratio"], job.settings
    if job["warmup_steps"]:
        job.pass_over("warmup_steps wins", "warmup_ratio")
    counts_steps = job["warmup_steps"] >= 1
    settings |= {"schedule.warmup_steps": int(warmup)} if counts_steps else {"schedule.warmup_ratio": warmup}
    if only_warmup:
        job.pass_over("the DeepSpeed file's scheduler wins", "lr_scheduler_type", "lr_scheduler_kwargs")
        return
    chosen = job.choose("lr_scheduler_type", {name: name for name in _TYPES})
    if chosen is None:
        return
    settings["schedule.shape"], keys = _TYPES[chosen]
    options = job.side_file(keys, _options(job) if keys else {}, "lr_scheduler_kwargs")
    if not keys:
        job.pass_over(f"{chosen} takes none", "lr_scheduler_kwargs")
    floors = {"min_lr": 1, "lr_end": 1, "min_lr_rate": job["learning_rate"], "min_lr_ratio": job["learning_rate"]}
    settings["schedule.min_lr"] = next(
        (options[key] * by for key, by in floors.items() if key in keys and options[key]), None
    )
    if chosen == "constant":
        settings |= {"schedule.warmup_steps": None, "schedule.warmup_ratio": None}
        job.pass_over("the constant schedule has no warm-up", "warmup_steps", "warmup_ratio")
    elif chosen == "inverse_sqrt" and not warmup:
        job.refuse("lr_scheduler_type", "it needs a warm-up, which sets its time scale")
    elif chosen == "warmup_stable_decay":
        _plateau(job, options, int(warmup) if counts_steps or not warmup else None)


def _options(job: Reading) -> dict[str, Any]:
    options = job["lr_scheduler_kwargs"] or {}
    options = parse_yaml(options, "lr_scheduler_kwargs") or {} if isinstance(options, str) else options
    if isinstance(options, dict):
        return {str(key): value for key, value in options.items()}
    job.refuse("lr_scheduler_kwargs", 'it should be a mapping, such as {"min_lr": 1e-6}')
    return {}


def _plateau(job: Reading, options: Reading, warmup: int | None) -> None:
    """Where transformers needs to be told, LLaMA-Factory keeps a third of what follows the warm-up level."""
    stable, decay = options["num_stable_steps"], options["num_decay_steps"]
    job.settings |= {
        "schedule.shape": options.choose("decay_type", _FALLS),
        "schedule.decay_steps": decay or _TWO_THIRDS,
        "schedule.start_lr": job.settings["schedule.min_lr"],
    }
    if None not in (stable, decay, warmup):
        job.settings["schedule.end_step"] = warmup + stable + decay
    elif (stable, decay) != (None, None):
        remedy = "Give warmup_steps, num_stable_steps and num_decay_steps to place it elsewhere"
        job.differ("lr_scheduler_kwargs", f"the fall ends with the run. {remedy}")
