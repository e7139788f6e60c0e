"""Examples that are made for one step, and held in memory."""

from collections.abc import Sequence

import numpy as np

from anygauge.data.examples import Segment
from anygauge.data.order import Indices


class SegmentList:
    """Each example is some segments that stay in one micro-batch."""

    def __init__(self, examples: Sequence[list[Segment]]) -> None:
        self._examples, self.indices = examples, np.arange(len(examples))
        self._lengths = np.array([sum(len(each.inputs) for each in one) for one in examples], np.int64)

    def segments(self, index: int) -> list[Segment]:
        return self._examples[index]

    def lengths(self, indices: Indices) -> Indices:
        return self._lengths[indices]
