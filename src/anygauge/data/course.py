"""The order of a run whose mixture or batch size changes. Each source goes on from where the leg before left it."""

import bisect
import math
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from anygauge.data.legs import DataLeg, SourceFacts
from anygauge.data.order import EpochOrder, Indices, Order, Stream

_BLOCK = 2**13  # of a pool's examples, which are sifted at once


@dataclass(frozen=True)
class Sifted(Stream):
    """One source's examples, in the order in which a pool of all sources would have gone on to take them."""

    pool: Stream
    first: int  # its first example in the pool
    found: list[int] = field(default_factory=lambda: [0], compare=False)  # how many lie before each block

    def at(self, turns: Indices) -> Indices:
        turns = turns + self.taken
        while self.found[last := len(self.found) - 1] <= turns.max():  # two threads may be here, so nothing is appended
            self.found[last + 1 : last + 2] = [self.found[last] + len(self._block(last))]
        blocks = np.array([bisect.bisect_right(self.found, turn) - 1 for turn in turns.tolist()])
        for block in np.unique(blocks).tolist():
            turns[blocks == block] = self._block(block)[turns[blocks == block] - self.found[block]]
        return turns

    def _block(self, number: int) -> Indices:
        size = min(_BLOCK, self.pool.size)
        places = self.pool.at(np.arange(number * size, (number + 1) * size)) - self.first
        return places[(places >= 0) & (places < self.size)]


class _Left(NamedTuple):
    """What a leg has left of a source, or of a pool."""

    stream: Stream
    shuffle: int | None  # its seed
    tokens: int  # in an epoch


class Course(Order):
    """A step's indices are into the examples of its own leg."""

    def __init__(self, legs: list[DataLeg]) -> None:
        self.legs, self._afters = legs, [leg.after for leg in legs]
        self.reshuffled: dict[int, list[str]] = {}  # by a leg's `after`, the sources that can't go on without repeats
        self._left: dict[str, _Left] = {}
        self._pooled: list[_Left] = []  # the sources of the last pool, as long as nothing else has taken from them
        self._orders: list[Order] = []
        self._examples, self._tokens = [0], [Fraction()]  # before each leg
        for leg, following in zip(legs, [*legs[1:], None], strict=True):
            self._orders.append(self._order_of(leg))
            if following:
                self._note_what_is_left(leg, following.after)
                count = self._orders[-1].examples_after(following.after) - self._orders[-1].examples_after(leg.after)
                self._examples.append(self._examples[-1] + count)
                self._tokens.append(self._tokens[-1] + count * leg.example_tokens)

    def leg_of(self, step: int) -> DataLeg:
        return self.legs[self._number(step)]

    def at(self, step: int) -> Indices:
        return self._orders[self._number(step)].at(step)

    def left_after(self, step: int) -> list[Stream]:
        return self._orders[self._number(step)].left_after(step)

    def epochs_after(self, step: int) -> Fraction:
        if isinstance(order := self._orders[self._number(step)], EpochOrder):
            return order.epochs_after(step)
        return Fraction(self.examples_after(step), sum(self.leg_of(step).sizes))

    def examples_after(self, step: int) -> int:
        return self._examples[self._number(step)] + self._in_its_leg(step)

    def tokens_after(self, step: int) -> int:
        """Exact for windows. Rows count with their mean length."""
        return math.ceil(self._tokens[self._number(step)] + self._in_its_leg(step) * self.leg_of(step).example_tokens)

    def _number(self, step: int) -> int:
        return max(0, bisect.bisect_left(self._afters, step) - 1)

    def _in_its_leg(self, step: int) -> int:
        order = self._orders[self._number(step)]
        return order.examples_after(step) - order.examples_after(self.leg_of(step).after)

    def _order_of(self, leg: DataLeg) -> Order:
        own, names = leg.batching.order(leg.sizes, leg.weights), [each.name for each in leg.sources]
        self.reshuffled[leg.after] = lost = []
        found = [self._left.get(by_content) or self._left.get(by_name) for by_content, by_name in _keys(leg.sources)]
        if not self._orders:
            return own
        if isinstance(own, EpochOrder) and isinstance(self._orders[-1], EpochOrder):  # a step's place is its number
            lost += [name for name, left in zip(names, found, strict=True) if left]
            return own
        tokens = [each.tokens for each in leg.sources]
        if leg.weights is None and found == self._pooled:
            order, found = leg.batching.in_turns([sum(leg.sizes)], [1.0]), [self._left["pool"]]
            names, tokens = [", ".join(names)], [sum(tokens)]
        else:
            order = leg.batching.in_turns(leg.sizes, leg.shares)
        streams = order.left_after(0)
        for which, (new, left) in enumerate(zip(streams, found, strict=True)):
            if left and (left.stream.size, left.shuffle) == (new.size, _shuffle(leg)):
                streams[which] = left.stream
            elif left and new.size and (passed := _tokens_passed(left)):
                streams[which] = new.after(math.ceil(passed * new.size / tokens[which]))
                lost += [names[which]] if leg.batching.shuffle or left.shuffle is not None else []
        return order.going_on(leg.after, streams)

    def _note_what_is_left(self, leg: DataLeg, step: int) -> None:
        streams = self._orders[-1].left_after(step)
        if is_pool := len(streams) < len(leg.sources):
            self._left["pool"] = _Left(streams[0], _shuffle(leg), sum(each.tokens for each in leg.sources))
            firsts = np.cumsum([0, *leg.sizes]).tolist()
            streams = [Sifted(size, 0, streams[0], first) for size, first in zip(leg.sizes, firsts, strict=False)]
        left = [_Left(stream, _shuffle(leg), each.tokens) for stream, each in zip(streams, leg.sources, strict=True)]
        self._pooled = left if is_pool else []
        for keys, each in zip(_keys(leg.sources), left, strict=True):
            self._left |= dict.fromkeys(keys, each)


def _keys(sources: list[SourceFacts]) -> list[list[str]]:
    """A source is known by its content or, if that was edited, by its name. A job may list one twice."""
    seen: Counter[str] = Counter()
    keys = []
    for each in sources:
        seen.update(own := [f"content {each.fingerprint}", f"name {each.name}"])
        keys.append([f"{key} {seen[key]}" for key in own])
    return keys


def _shuffle(leg: DataLeg) -> int | None:
    return leg.batching.seed if leg.batching.shuffle else None


def _tokens_passed(left: _Left) -> Fraction:
    stream = left.stream
    epochs = Fraction(stream.taken, stream.size or 1)
    epochs += Fraction(stream.pool.taken, stream.pool.size) if isinstance(stream, Sifted) else 0
    return epochs * left.tokens
