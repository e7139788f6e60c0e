"""The batch size, the run's length and the learning rate. Megatron counts the last two in examples."""

import itertools
import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from anygauge.dialects.megatron.layout import data_ranks
from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Renamed, into, table, to

_Share = Annotated[float, Field(ge=0, le=1)]
_Length = Annotated[int, Field(gt=0, lt=2**62)]

KEYS = table(
    {
        "global_batch_size": to("train.batch_size", PositiveInt),
        "micro_batch_size": into("train.batch_size, if global_batch_size is absent", PositiveInt),
        "batch_size": Renamed("micro_batch_size"),
        "rampup_batch_size": into("train.ramp_start, ramp_increment, ramp_examples", list[NonNegativeInt]),
        "step_batch_size_schedule": into("train.batch_size, ramp_start, ramp_increment, ramp_examples", Any),
        "iterations_to_skip": into("train.skip_steps", list[PositiveInt]),
        "train_iters": to("train.steps", _Length),
        "train_samples": to("train.examples", _Length),
        "min_lr": to("schedule.min_lr", NonNegativeFloat, 0.0),
        "lr_warmup_init": to("schedule.start_lr", NonNegativeFloat, 0.0),
        "lr_decay_style": into("schedule.shape", str, "linear"),
        "lr_wsd_decay_style": into("schedule.shape", str, "exponential"),
        "lr_warmup_fraction": into("schedule.warmup_steps or warmup_examples", _Share),
        "warmup": Renamed("lr_warmup_fraction"),
        **{
            f"lr_{theirs}_{unit}": into(f"schedule.{ours}", NonNegativeInt)
            for unit in ("iters", "samples")
            for theirs, ours in (
                ("warmup", "warmup_steps or warmup_examples"),
                ("decay", "end_step or end_examples"),
                ("wsd_decay", "decay_steps or decay_examples"),
            )
        },
    },
)

_SHAPES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "inverse-square-root": "inverse_sqrt"}
_STEP = re.compile(r"(\d{1,18}(?:\.\d{1,9})?)([KMBT]?):(\d{1,9})\b")
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_WSD_SHAPES = {"linear": "linear", "cosine": "cosine", "exponential": "exponential", "minus_sqrt": "sqrt"}


def translate(reading: Reading) -> None:
    reading.found.schedule_by_length = bool(reading["lr_warmup_fraction"])
    settings = reading.settings
    settings["train.skip_steps"] = reading["iterations_to_skip"] or None
    ramp = _stepped_ramp(reading) if reading["step_batch_size_schedule"] else reading["rampup_batch_size"]
    reading.require(
        "lr",
        "seq_length",
        "global_batch_size" if reading["global_batch_size"] else "micro_batch_size",
        "train_samples" if reading["train_samples"] else "train_iters",
    )
    if reading["global_batch_size"] or reading["step_batch_size_schedule"]:
        reading.pass_over("micro-batches are sized to fit the memory", "micro_batch_size")
    else:
        reading.batch_by_ranks(reading["micro_batch_size"], data_ranks(reading))
    batch = settings.get("train.batch_size") or 1  # an unreadable override is refused later
    ramps = _ramp(reading, ramp, batch)
    if reading.overridden("train.examples") and not reading.overridden("train.steps"):
        settings["train.steps"] = None
    steps, examples = settings["train.steps"], settings["train.examples"]
    length = steps * batch if steps else examples or batch
    if steps or not (ramps or length % batch):
        settings |= {"train.steps": length // batch, "train.examples": None}
    elif ramps:
        _finish_ramp(reading, ramp, batch, length)
    _schedule(reading, batch, length, ramps)


def _stepped_ramp(reading: Reading) -> list[int] | None:
    """Where the sizes rise evenly, it is a ramp. Each holds from a number of tokens on."""
    reading.require("seq_length")
    steps = sorted(
        (int(Fraction(tokens) * _UNITS[unit]) // reading["seq_length"], int(size))
        for tokens, unit, size in _STEP.findall(str(reading["step_batch_size_schedule"]).upper())
    )
    rises = {(later[0] - earlier[0], later[1] - earlier[1]) for earlier, later in itertools.pairwise(steps)}
    if len(rises) != 1 or steps[0][0] or min(*min(rises), steps[0][1]) <= 0:
        reading.refuse("step_batch_size_schedule", "only equal rises at equal distances are supported: 0:8 1B:16 2B:24")
        return None
    reading.settings["train.batch_size"] = steps[-1][1]
    return [steps[0][1], min(rises)[1], steps[-1][0]]


def _ramp(reading: Reading, sizes: list[int] | None, batch: int) -> bool:
    match sizes:
        case None | []:
            return False
        case [start, increment, examples] if start and increment:
            if start >= batch or not examples:
                reading.pass_over("the batch size has no room to rise", "rampup_batch_size")
                return False
            ramp = {"train.ramp_start": start, "train.ramp_increment": increment, "train.ramp_examples": examples}
            reading.settings |= ramp
            return True
    reading.found.problems.append("rampup_batch_size needs a first size, an increment and a number of examples.")
    return False


def _finish_ramp(reading: Reading, sizes: Any, batch: int, examples: int) -> None:
    """Megatron takes a step that starts within the ramp, even if that goes past `train_samples`."""
    from anygauge.data.order import Ramp, StreamOrder  # imports NumPy

    ramp = Ramp(*sizes)
    order = StreamOrder([1], [1.0], batch, ramp, 0, False)
    steps = order.steps_within(examples)
    taken = order.examples_after(steps)
    if taken < examples if reading["step_batch_size_schedule"] else taken <= min(examples, ramp.examples):
        reading.settings |= {"train.steps": steps + 1, "train.examples": None}


def _schedule(reading: Reading, batch: int, length: int, ramps: bool) -> None:
    def examples(name: str) -> int:
        count: int = (reading[f"lr_{name}_iters"] or 0) * batch or reading[f"lr_{name}_samples"] or 0
        return count

    def put(in_steps: str, in_examples: str, count: Fraction | int, whole_steps: bool = not ramps) -> None:
        if whole_steps and count % batch == 0:
            reading.settings[f"schedule.{in_steps}"] = count // batch
        else:
            reading.settings[f"schedule.{in_examples}"] = float(count) if count % 1 else int(count)

    style = reading.choose("lr_decay_style", _SHAPES | {"WSD": "WSD"})
    shape = reading.choose("lr_wsd_decay_style", _WSD_SHAPES) if style == "WSD" else style
    reading.settings["schedule.shape"] = shape
    end, fraction = examples("decay") or length, reading["lr_warmup_fraction"]
    if fraction and examples("warmup"):
        reading.found.problems.append("lr_warmup_fraction and a length of the warm-up are both set. Keep one.")
    warmup = Fraction(str(fraction)) * end if fraction else examples("warmup")
    put("warmup_steps", "warmup_examples", warmup)
    if shape == "inverse_sqrt" and not warmup:  # it then falls from the first example, not from the first step
        put("end_step", "end_examples", end, whole_steps=False)
    elif shape != "constant" and (ramps or end != length or length % batch):
        put("end_step", "end_examples", end)
    if style != "WSD":
        reading.pass_over("it is for WSD", "lr_wsd_decay_style", "lr_wsd_decay_iters", "lr_wsd_decay_samples")
    elif not examples("wsd_decay"):
        reading.found.problems.append("WSD needs lr_wsd_decay_iters or lr_wsd_decay_samples. Set one.")
    else:
        put("decay_steps", "decay_examples", examples("wsd_decay"))
        if examples("wsd_decay") > end - warmup:
            reading.differ("lr_decay_style", "the fall would start within the warm-up, and starts after it instead")
