"""Deals a step's examples to ranks and micro-batches, and lays each rank's part out as a Pack."""

import heapq
import math
from collections.abc import Iterator, Sequence

import numpy as np

from anygauge.data.examples import Examples, Packable, Segment
from anygauge.data.order import Indices
from anygauge.models.pack import UNTRAINED, Pack, WholePack
from anygauge.parallel.mesh import ALONE, Group, Mesh

PIPELINE_MULTIPLE = 64  # a pipeline is set up again whenever its size changes, so sizes are rounded up to this


def deal(lengths: Sequence[int], budget: int, multiple: int = 1) -> list[list[int]]:
    """Groups of examples, each within `budget` tokens and about as full as the others. A longer example goes alone.

    Their number is a multiple of `multiple`, so some may be empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    count = max(1, math.ceil(sum(min(length, budget) for length in lengths) / budget))
    while True:
        groups: list[list[int]] = [[] for _ in range(_round_up(count, multiple))]
        emptiest = [(0, group) for group in range(len(groups))]
        for index in longest_first:
            load, group = emptiest[0]
            if load and load + lengths[index] > budget:
                break
            groups[group].append(index)
            heapq.heapreplace(emptiest, (load + lengths[index], group))
        else:
            return groups
        count = len(groups) + 1 + len(groups) // 20


def deal_rows(lengths: Sequence[int], budget: int, multiple: int = 1) -> list[list[int]]:
    """Like `deal`, where every example of a group is padded to the longest."""
    groups: list[list[int]] = []
    most = math.ceil(len(lengths) / multiple)  # or some ranks would get nothing
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not groups or len(groups[-1]) >= min(most, budget // lengths[groups[-1][0]]):
            groups.append([])
        groups[-1].append(index)
    return groups + [[] for _ in range(_round_up(max(1, len(groups)), multiple) - len(groups))]


def share_of(dataset: Examples, indices: Indices, among: Group) -> Indices:
    """One fault-tolerant group's examples."""
    if among.size == 1:
        return indices
    lengths = dataset.lengths(indices).tolist()
    return indices[deal(lengths, sum(lengths), among.size)[among.rank]]


def micro_batches(
    dataset: Packable,
    indices: Indices,
    budget: int,
    mesh: Mesh = ALONE,
    pipelined: bool = False,
    padded: bool = False,
    lanes: int = 1,
) -> Iterator[Pack]:
    """This rank's. Every rank gets as many, empty ones if need be, or its collectives would have no partner.

    A pipeline's schedule needs a multiple of its ranks, all of one size. `padded` is for a model that takes a row each.
    """
    layout, lengths = mesh.layout, dataset.lengths(indices).tolist()
    groups = (deal_rows if padded else deal)(
        lengths, budget, lanes * layout.data_ranks * (layout.pipeline if pipelined else 1)
    )
    # Their tokens are about even, so attention decides the cost. The ranks wait for each other in every round.
    groups.sort(key=lambda group: -sum(lengths[place] ** 2 for place in group))
    rounds = [groups[start : start + mesh.data.size] for start in range(0, len(groups), mesh.data.size)]
    mine = [each[-1 - mesh.data.rank if turn % 2 else mesh.data.rank] for turn, each in enumerate(rounds)]
    contents = ([segment for place in group for segment in dataset.segments(indices[place])] for group in mine)
    if not pipelined or layout.pipeline == 1:
        return (pack(segments, mesh) for segments in contents)
    everything = list(contents)
    longest = max(sum(_round_up(len(each.inputs), layout.example_multiple) for each in one) for one in everything)
    return (pack(segments, mesh, _round_up(max(longest, 1), PIPELINE_MULTIPLE)) for segments in everything)


def pack(segments: Sequence[Segment], mesh: Mesh = ALONE, at_least: int = 1) -> Pack:
    """Padding goes at the end of a segment, where no real token sees it, and into one segment of its own."""
    layout = mesh.layout
    lengths = [_round_up(len(segment.inputs), layout.example_multiple) for segment in segments]
    if filler := _round_up(max(sum(lengths), at_least), layout.pack_multiple) - sum(lengths):
        lengths.append(filler)
    starts = np.cumsum([0, *lengths])
    tokens, targets, real = np.zeros(starts[-1], np.int64), np.full(starts[-1], UNTRAINED), np.zeros(starts[-1], bool)
    for segment, start in zip(segments, starts, strict=False):
        span = slice(start, start + len(segment.inputs))
        tokens[span], targets[span], real[span] = segment.inputs, segment.targets, True
    positions = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    chunk = positions * layout.example_multiple // np.repeat(lengths, lengths)
    ring_rank = np.minimum(chunk, layout.example_multiple - 1 - chunk)
    places = np.argsort(ring_rank, kind="stable").reshape(layout.context_ranks, -1)
    by_segment, by_token = {}, {}
    for name, first in segments[0].extras.items() if segments else ():
        values = [segment.extras[name] for segment in segments]
        if np.ndim(first):
            by_token[name] = np.zeros(len(tokens), np.float32)
            by_token[name][real] = np.concatenate(values)
        else:
            by_segment[name] = np.array(values, np.float32)
    examples, prefixes = tuple(segment.example for segment in segments), tuple(segment.prefix for segment in segments)
    if prefixes := prefixes + (0,) * bool(filler) if any(prefixes) else ():
        positions += np.repeat(prefixes, lengths)
    extras = by_segment, by_token
    return WholePack(tokens, targets, real, positions, tuple(lengths), places, examples, *extras, prefixes).share(mesh)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
