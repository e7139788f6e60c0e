"""A leg is a run of steps that take their examples by one rule. A run records its legs, and `course.py` joins them."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from anygauge.data.order import EpochOrder, Order, Ramp, StreamOrder
from anygauge.job.data_keys import DataSection
from anygauge.job.errors import InputError
from anygauge.job.train_keys import TrainSection


@dataclass(frozen=True)
class SourceFacts:
    name: str = field(compare=False)
    fingerprint: str
    size: int  # the examples that train
    tokens: int  # in all of those
    held_out: int = field(default=0, compare=False)  # the windows after those, before any for the test


@dataclass(frozen=True)
class Batching:
    """The keys that turn examples into steps."""

    batch_size: int
    ramp: Ramp | None
    seed: int
    shuffle: bool
    whole_epochs: bool
    drop_last: bool = False
    fill_last: bool = False

    @classmethod
    def of(cls, train: TrainSection, data: DataSection, whole_epochs: bool) -> Self:
        ramp = None
        if train.ramp_start and train.ramp_examples:
            ramp = Ramp(train.ramp_start, train.ramp_increment or train.ramp_start, train.ramp_examples)
        return cls(train.batch_size, ramp, train.seed, data.shuffle, whole_epochs, data.drop_last, data.fill_last)

    def order(self, sizes: list[int], weights: list[float] | None) -> Order:
        # A full step of a corpus with fewer windows than that would only hold the same ones several times.
        if (self.whole_epochs or sum(sizes) < self.batch_size) and weights is None and self.ramp is None:
            return EpochOrder(sum(sizes), self.batch_size, self.seed, self.shuffle, self.drop_last, self.fill_last)
        return self.in_turns(sizes, weights) if weights else self.in_turns([sum(sizes)], [1.0])

    def in_turns(self, sizes: list[int], weights: list[float]) -> StreamOrder:
        return StreamOrder(sizes, weights, self.batch_size, self.ramp, self.seed, self.shuffle)


@dataclass(frozen=True)
class DataLeg:
    """Two are equal if they have the same rule."""

    after: int = field(compare=False)  # the step before its first
    sources: list[SourceFacts]
    weights: list[float] | None
    batching: Batching
    data: dict[str, Any] = field(compare=False)  # the job's section, from which its examples can be read again

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        try:
            return TypeAdapter(cls).validate_python(stored)
        except ValidationError:
            raise InputError("The `legs` in the run's run.json are damaged. Restore that file.") from None

    @property
    def sizes(self) -> list[int]:
        return [each.size for each in self.sources]

    @property
    def shares(self) -> list[float]:
        return self.weights or [float(size) for size in self.sizes]

    @property
    def example_tokens(self) -> Fraction:
        """On average."""
        shares = [Fraction(str(each)) for each in self.shares]
        means = (Fraction(each.tokens, each.size or 1) for each in self.sources)
        return sum((share * mean for share, mean in zip(shares, means, strict=True)), Fraction()) / sum(shares)


def legs_to_repeat(step: int, past: list[DataLeg], planned: list[DataLeg]) -> list[DataLeg] | None:
    """The plan of a run that is back at `step`, before a change that its job has: the `past`, with that change in it.

    There is none if those steps took other sources than the job reads.
    """
    now = planned[-1]
    if not (step and past and past[-1].after > step and past[-1] == now):
        return None
    ahead = past[sum(leg.after <= step for leg in past) - 1 :]
    if any(leg.sources != now.sources for leg in ahead):
        return None
    return [replace(leg, sources=now.sources, data=now.data) for leg in ahead]  # the files may have moved


def legs_from(step: int, past: list[DataLeg], planned: list[DataLeg]) -> list[DataLeg]:
    """The `past` ones as far as `step`, and the `planned` ones from there on."""
    legs = [leg for leg in past if leg.after < step]
    start = step if legs else 0
    current = [leg for leg in planned if leg.after <= start][-1]
    for leg in (replace(current, after=start), *(leg for leg in planned if leg.after > start)):
        if legs and legs[-1] == leg:  # it may know a newer place of the files
            leg = replace(leg, after=legs.pop().after)
        legs.append(leg)
    return legs
