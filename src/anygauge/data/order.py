"""Which examples a step holds. It follows from the seed and the step alone, so a resume has nothing to replay."""

import bisect
import copy
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from operator import itemgetter
from typing import Self

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_ROUNDS = 8
_CYCLE = 100_000  # so a mixture's weights are kept to five places


def mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A hash whose high bits depend on all of the input's."""
    values = values * np.uint64(0xBF58476D1CE4E5B9)
    return (values ^ (values >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)


def permute(places: Indices, size: int, key: str) -> Indices:
    """Where a keyed shuffle of range(size) sends each place, without building the shuffle.

    A Feistel network permutes the next even power of two; a result past `size` goes through it again. Being our own, it
    can't change with NumPy's version. Stored runs depend on it, so it must never change.
    """
    half = max(2, math.ceil((size - 1).bit_length() / 2))
    bits, mask = np.uint64(half), np.uint64(2**half - 1)
    round_keys = np.frombuffer(hashlib.shake_256(key.encode()).digest(8 * _ROUNDS), "<u8")
    values = places.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> bits, values[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (mix(right + round_key) >> (np.uint64(64) - bits))
        values[pending] = (left << bits) | right
        pending = values >= size
    return values.astype(np.int64)


def share(fraction: float, whole: int) -> int:
    """`fraction * whole`, rounded up. The decimal is taken as written: in floats, 0.07 of 100 would be 8."""
    return math.ceil(Fraction(str(fraction)) * whole)


def interval(every: float, steps: int) -> int:
    """Below 1, `every` is a share of the run."""
    return int(every) if every >= 1 else share(every, steps)


@dataclass(frozen=True)
class Stream(ABC):
    """A source's examples in the order that they are taken, through one epoch after another."""

    size: int
    taken: int

    @abstractmethod
    def at(self, turns: Indices) -> Indices:
        """The examples that come so many turns after those already taken."""

    def after(self, turns: int) -> Self:
        return replace(self, taken=self.taken + turns)


@dataclass(frozen=True)
class Epochs(Stream):
    key: str | None  # of the shuffle, if there is one

    def at(self, turns: Indices) -> Indices:
        epochs, places = np.divmod(turns + self.taken, self.size)
        for epoch in np.unique(epochs).tolist() if self.key else ():
            places[epochs == epoch] = permute(places[epochs == epoch], self.size, f"{self.key}/epoch {epoch}")
        return places


def steps_within(amount: int, amount_after: Callable[[int], int]) -> int:
    """Every step must add at least 1."""
    return max(1, bisect.bisect_right(range(amount + 1), amount, key=amount_after) - 1)


class Order(ABC):
    @abstractmethod
    def at(self, step: int) -> Indices:
        """The examples of a step, counted from 1."""

    @abstractmethod
    def epochs_after(self, step: int) -> Fraction: ...

    @abstractmethod
    def examples_after(self, step: int) -> int: ...

    @abstractmethod
    def left_after(self, step: int) -> list[Stream]:
        """What is still to come of each source, or of all together if they are shuffled as one."""

    def steps_within(self, examples: int) -> int:
        """The whole steps that so many examples fill, and at least one."""
        return steps_within(examples, self.examples_after)

    def steps_for(self, epochs: float) -> int:
        wanted, steps = Fraction(str(epochs)), 1
        while self.epochs_after(steps) < wanted:
            steps *= 2
        return bisect.bisect_left(range(steps), wanted, key=self.epochs_after)


@dataclass(frozen=True)
class EpochOrder(Order):
    """An epoch takes each example once, so its last step may be short."""

    examples: int
    batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool = False
    fill_last: bool = False  # the first examples come twice, anywhere in the epoch

    @property
    def _places(self) -> int:
        return self.steps_per_epoch * self.batch_size if self.fill_last else self.examples

    @property
    def steps_per_epoch(self) -> int:
        return (self.drop_last and self.examples // self.batch_size) or math.ceil(self.examples / self.batch_size)

    def at(self, step: int) -> Indices:
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        places = np.arange(batch * self.batch_size, min((batch + 1) * self.batch_size, self._places), dtype=np.int64)
        return (permute(places, self._places, f"{self.seed}/epoch {epoch}") if self.shuffle else places) % self.examples

    def epochs_after(self, step: int) -> Fraction:
        return Fraction(step, self.steps_per_epoch)

    def examples_after(self, step: int) -> int:
        epochs, batches = divmod(step, self.steps_per_epoch)
        return epochs * min(self._places, self.steps_per_epoch * self.batch_size) + batches * self.batch_size

    def left_after(self, step: int) -> list[Stream]:
        epochs, batches = divmod(step, self.steps_per_epoch)
        taken = epochs * self._places + batches * self.batch_size
        return [Epochs(self._places, taken, str(self.seed) if self.shuffle else None)]


@dataclass(frozen=True)
class Ramp:
    """As in Megatron: each size below the final one lasts for an equal share of `examples`."""

    start: int
    increment: int
    examples: int


class StreamOrder(Order):
    """Every step is full. The sources take turns by their weights, and each goes through epochs of its own."""

    def __init__(
        self, sizes: list[int], weights: list[float], batch_size: int, ramp: Ramp | None, seed: int, shuffle: bool
    ) -> None:
        self._sizes, self._firsts, self._before = sizes, np.cumsum([0, *sizes]), 0
        self._streams: list[Stream] = [
            Epochs(size, 0, f"{seed}/source {which}" if shuffle else None) for which, size in enumerate(sizes)
        ]
        # One cycle of turns, in which each source's are evenly spread. It repeats, so any place in it is arithmetic.
        cycle = _CYCLE if len(sizes) > 1 else 1
        self._turns = [max(1, round(cycle * weight / sum(weights))) if weight else 0 for weight in weights]
        sources = np.repeat(np.arange(len(sizes)), self._turns)
        turn = np.concatenate([np.arange(turns) for turns in self._turns])
        in_time = np.argsort((turn + 0.5) / np.take(self._turns, sources), kind="stable")
        self._source, self._turn = sources[in_time], turn[in_time]
        self._phases = list(_phases(batch_size, ramp))

    def going_on(self, step: int, streams: list[Stream]) -> Self:
        """An order for the steps after this one, which takes from these streams."""
        later = copy.copy(self)
        later._streams, later._before = streams, self.examples_after(step)
        return later

    def at(self, step: int) -> Indices:
        taken = np.arange(self.examples_after(step - 1), self.examples_after(step), dtype=np.int64) - self._before
        cycle, slot = np.divmod(taken, len(self._source))
        source = self._source[slot]
        places = cycle * np.take(self._turns, source) + self._turn[slot]
        for which in np.unique(source).tolist():
            places[source == which] = self._streams[which].at(places[source == which])
        indices: Indices = self._firsts[source] + places
        return indices

    def epochs_after(self, step: int) -> Fraction:
        return Fraction(self.examples_after(step), sum(self._sizes))

    def examples_after(self, step: int) -> int:
        steps_before, taken_before, size = self._phases[bisect.bisect_right(self._phases, step, key=itemgetter(0)) - 1]
        return taken_before + (step - steps_before) * size

    def left_after(self, step: int) -> list[Stream]:
        cycles, slots = divmod(self.examples_after(step) - self._before, len(self._source))
        begun = np.bincount(self._source[:slots], minlength=len(self._turns)).tolist()
        return [
            stream.after(cycles * turns + more)
            for stream, turns, more in zip(self._streams, self._turns, begun, strict=True)
        ]


def _phases(batch_size: int, ramp: Ramp | None) -> Iterator[tuple[int, int, int]]:
    """For each batch size: the steps and the examples before it, and the size."""
    steps = taken = 0
    if ramp is not None:
        sizes = range(ramp.start, batch_size, ramp.increment)
        for number, size in enumerate(sizes, start=1):
            if (count := math.ceil((Fraction(ramp.examples * number, len(sizes)) - taken) / size)) > 0:
                yield steps, taken, size
                steps, taken = steps + count, taken + count * size
    yield steps, taken, batch_size
