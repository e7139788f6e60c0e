"""Which examples a step holds. It follows from the seed and the step alone, so a resume has nothing to replay."""

import hashlib
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_ROUNDS = 8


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
            mixed = (right + round_key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ (mixed >> (np.uint64(64) - bits))
        values[pending] = (left << bits) | right
        pending = values >= size
    return values.astype(np.int64)


def share(fraction: float, whole: int) -> int:
    """`fraction * whole`, rounded up. The decimal is taken as written: in floats, 0.07 of 100 would be 8."""
    return math.ceil(Fraction(str(fraction)) * whole)


@dataclass(frozen=True)
class Order:
    examples: int
    batch_size: int
    seed: int
    shuffle: bool

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    def at(self, step: int) -> Indices:
        """The examples of a step, counted from 1. An epoch takes each example once; its last step may be short."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        places = np.arange(batch * self.batch_size, min((batch + 1) * self.batch_size, self.examples), dtype=np.int64)
        return permute(places, self.examples, f"{self.seed}/epoch {epoch}") if self.shuffle else places
