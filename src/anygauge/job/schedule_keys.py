"""The keys that give each step its learning rate."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from anygauge.job.section import Interval, Section

ALTERNATIVES = (
    ("warmup_steps", "warmup_ratio", "warmup_examples"),
    ("decay_steps", "decay_examples"),
    ("end_step", "end_examples"),
)


class ScheduleSection(Section):
    shape: Literal["cosine", "constant", "linear", "sqrt", "exponential", "inverse_sqrt"] = "cosine"
    """How the rate falls from `optimizer.lr` to `schedule.min_lr`."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The warm-up as a fraction of the run, rounded up."""
    max_warmup_steps: PositiveInt | None = None
    """The most steps that this fraction may come to."""
    rounding: Literal["up", "axolotl"] = "up"
    """How that fraction and `train.epochs` become whole steps: rounded up, or [as in Axolotl](migrating.md#axolotl)."""
    warmup_examples: NonNegativeInt | NonNegativeFloat = 0
    """The warm-up in examples. With any key in examples, the rate follows the examples taken, not the steps."""
    warmup_from_zero: bool = True
    """The first step's rate is 0. With `false` it is 1 / (warm-up steps + 1) of the peak, as in NeMo."""
    start_lr: NonNegativeFloat = 0.0
    """The rate that the warm-up rises from, in place of 0."""
    decay_steps: Interval | None = None
    """Fall only over this many last steps, after a plateau; below 1, over that share of those after the warm-up."""
    decay_examples: PositiveInt | None = None
    """The same in examples."""
    end_step: PositiveInt | None = None
    """The fall ends after this many steps, and the rate stays at `schedule.min_lr`. Default: the run's last step."""
    end_examples: PositiveInt | None = None
    """The same in examples."""
    min_lr: NonNegativeFloat = 0.0
    """The rate that the fall ends at."""

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for keys in ALTERNATIVES:
            if len(given := [key for key in keys if getattr(self, key)]) > 1:
                raise ValueError(f"set schedule.{given[0]} or schedule.{given[1]}, not both")
        return self
