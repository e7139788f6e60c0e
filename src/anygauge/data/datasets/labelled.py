"""KTO's examples: single answers, each good or bad."""

import numpy as np

from anygauge.data.datasets.rows import Rows
from anygauge.data.examples import Segment, as_segment
from anygauge.data.order import Indices
from anygauge.models.pack import UNTRAINED


class LabelledAnswers(Rows):
    def __init__(self, rows: Rows) -> None:
        super().__init__(rows.name, rows.sources, rows.source_names, rows.selection)

    def is_good(self, index: int) -> bool:
        file, row = self._in_file(index)
        return bool(file.note(row)[1])

    def segments(self, index: int) -> list[Segment]:
        extras = {"is_good": float(self.is_good(index))}
        return [each._replace(example=int(index), extras=extras) for each in super().segments(index)]

    def good_ones(self) -> Rows:
        good = np.fromiter(map(self.is_good, range(len(self))), bool, len(self))
        return Rows(self.name, self.sources, self.source_names, self.selection[good])

    def mismatched(self, indices: Indices) -> list[Segment]:
        """Each one's prompt with the answer of the one before: in the step or, if it is alone there, in the data.

        None is longer than the longest example.
        """
        given, segments = [self.segments(index)[0] for index in indices], []
        others = given if len(given) > 1 else self.segments((indices[0] - 1) % len(self))
        for place, (inputs, targets, *_) in enumerate(given):
            prompt, other = inputs[: (targets != UNTRAINED).argmax() + 1], others[place - 1].targets
            ids = np.concatenate((prompt, other[other != UNTRAINED]))[: self.longest]
            segments.append(as_segment((ids, np.arange(len(ids)) >= len(prompt)))._replace(example=place))
        return segments
