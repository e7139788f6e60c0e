"""The keys of `optimizer`."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    NonNegativeFloat,
    PositiveFloat,
)

from anygauge.job.section import Fraction, Section, split_commas


class OptimizerSection(Section):
    kind: Literal["adamw"] = "adamw"
    """The optimizer."""
    lr: NonNegativeFloat = 1e-4
    """The peak learning rate."""
    betas: Annotated[tuple[Fraction, Fraction], BeforeValidator(split_commas)] = (0.9, 0.999)
    """Decay rates of the two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator of the update."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    decay_norms: bool = False
    """Decay norms, biases and the other vectors too, and not only the matrices."""
    clip_norm: NonNegativeFloat | None = 1.0
    """The largest gradient norm. `0` or `null` switches clipping off."""
