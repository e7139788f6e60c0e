"""Preference examples: a chosen and a rejected answer to one prompt, each a sequence of its own."""

import numpy as np

from anygauge.data.datasets.rows import Rows
from anygauge.data.datasets.token_cache import TokenFile
from anygauge.data.examples import Segment, as_segment
from anygauge.data.order import Indices
from anygauge.models.pack import UNTRAINED


class _SplitRows(Rows):
    def __init__(self, rows: Rows) -> None:
        super().__init__(rows.name, rows.sources, rows.source_names, rows.selection)
        self._chosen_lengths = np.concatenate([file.splits() for file in self.files])[self.selection]


class Pairs(_SplitRows):
    """An example's length is that of both together, so they always share a micro-batch."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self.references = np.full((len(self), 2), np.nan, np.float32)  # if they are worked out before the first step

    @property
    def longest_sequence(self) -> int:
        return int(np.maximum(self._chosen_lengths, self.all_lengths - self._chosen_lengths).max(initial=0))

    def segments(self, index: int) -> list[Segment]:
        (ids, trained), split = self[index], self._chosen_lengths[index]
        sides = (as_segment((ids[side], trained[side])) for side in (slice(split), slice(split, None)))
        return [
            side._replace(example=int(index), extras={"reference": float(reference)})
            for side, reference in zip(sides, self.references[index], strict=True)
        ]


class RankedPairs(Pairs):
    """For a reward model."""

    def __init__(self, rows: Rows, pad_id: int | None) -> None:
        super().__init__(rows)
        self._pad_id = pad_id

    def segments(self, index: int) -> list[Segment]:
        return [scored_segment(each.inputs, self._pad_id, int(index)) for each in super().segments(index)]


def scored_segment(ids: Indices, pad_id: int | None, example: int) -> Segment:
    """Its one target marks the token that is scored. As in transformers, that is the last but for the pad token."""
    targets = np.full_like(ids, UNTRAINED)
    targets[np.flatnonzero(ids != pad_id).max(initial=0)] = 0
    return Segment(ids, targets, example)


class ChosenAnswers(_SplitRows):
    """The better half of each pair, as ordinary rows."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self.all_lengths = self._chosen_lengths
        self.longest, self.tokens = int(self.all_lengths.max(initial=0)), int(self.all_lengths.sum())

    def _place(self, index: int) -> tuple[TokenFile, slice]:
        file, span = super()._place(index)
        return file, slice(span.start, span.start + self._chosen_lengths[index])
