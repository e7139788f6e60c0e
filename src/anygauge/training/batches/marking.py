"""Examples whose segments carry more than their tokens, for the loss or the routers to find in `Pack.extras`."""

from collections import Counter, defaultdict

import numpy as np

from anygauge.data.examples import Examples, Packable, Segment
from anygauge.data.order import Indices
from anygauge.models.objective import Objective
from anygauge.models.pack import WEIGHT
from anygauge.models.routing_groups import FOLD, MEMBER, PART, START


def group_weights(dataset: Examples, step: Indices, size: int) -> dict[int, float]:
    """For each example, the weight on its tokens that makes the step's mean the mean of its groups' means.

    A group with no trained token counts as a loss of 0. An example that is in several groups gets its mean weight.
    """
    groups = [step[start : start + size] for start in range(0, len(step), size)]
    counts, times = [dataset.trained_tokens(group) for group in groups], Counter(step.tolist())
    even, weights = sum(counts) / len(groups), defaultdict[int, float](float)
    for group, count in zip(groups, counts, strict=True):
        for index in group.tolist():
            weights[index] += even / max(count, 1) / times[index]
    return weights


class WithWeights:
    def __init__(self, dataset: Packable, weights: dict[int, float]) -> None:
        self._dataset, self._weights, self.lengths = dataset, weights, dataset.lengths

    def segments(self, index: int) -> list[Segment]:
        return [
            each._replace(extras={**each.extras, WEIGHT: np.full(len(each.inputs), self._weights[index], np.float32)})
            for each in self._dataset.segments(index)
        ]


class InGroups:
    """Each of its examples is a routing group: `size` of the given ones, which so stay in one micro-batch."""

    def __init__(self, dataset: Packable, examples: Indices, size: int, objective: Objective) -> None:
        self._dataset, self._parts, self._zigzag = dataset, objective.routing_parts, objective.routing_zigzag
        self._groups = [examples[start : start + size] for start in range(0, len(examples), size)]
        self.indices = np.arange(len(self._groups))
        self._lengths = np.add.reduceat(dataset.lengths(examples), self.indices * size)

    def lengths(self, indices: Indices) -> Indices:
        return self._lengths[indices]

    def segments(self, index: int) -> list[Segment]:
        marked = []
        for member, segments in enumerate(map(self._dataset.segments, self._groups[index])):
            *starts, length = np.cumsum([0, *(len(each.inputs) for each in segments)]).tolist()
            common = {MEMBER: member, PART: -(-length // self._parts), FOLD: self._parts * self._zigzag}
            marked += [
                each._replace(extras={**each.extras, **common, START: start})
                for each, start in zip(segments, starts, strict=True)
            ]
        return marked
