"""Examples whose segments carry more than their tokens, for the loss or the routers to find in `Pack.extras`."""

from collections import Counter, defaultdict
from itertools import accumulate

import numpy as np

from anygauge.data.examples import Examples, Packable, Segment
from anygauge.data.order import Indices
from anygauge.models.pack import START, WEIGHT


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


class WithStarts:
    def __init__(self, dataset: Packable) -> None:
        self._dataset, self.lengths = dataset, dataset.lengths

    def segments(self, index: int) -> list[Segment]:
        segments = self._dataset.segments(index)
        starts = accumulate((len(each.inputs) for each in segments), initial=0)
        return [
            each._replace(extras={**each.extras, START: start}) for each, start in zip(segments, starts, strict=False)
        ]
