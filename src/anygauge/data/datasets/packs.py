"""Fine-tuning examples that each hold several rows, chosen as LLaMA-Factory's `packing` chooses them."""

import bisect
from collections.abc import Iterator

import numpy as np

from anygauge.data.datasets.instruction_files import PREPARED
from anygauge.data.datasets.rows import Rows
from anygauge.data.examples import Segment, Tokens
from anygauge.data.order import Indices

_ROWS_TO_CHOOSE_FROM = 1000


def knapsacks(lengths: list[int], room: int) -> Iterator[list[int]]:
    """Each takes the longest row that still fits, again and again; of equal ones, the last."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        taken, left = [], room
        while fitting := bisect.bisect(waiting, left, key=lengths.__getitem__):
            taken.append(waiting.pop(fitting - 1))
            left -= lengths[taken[-1]]
        yield taken


class Packs(Rows):
    """No pack mixes sources."""

    def __init__(self, rows: Rows, seq_len: int, across: bool) -> None:
        super().__init__(rows.name, rows.sources, rows.source_names, rows.selection)
        self.rows, self._seq_len, self._across_rows = rows, seq_len, across
        sources = rows.sources_of(np.arange(len(rows)))
        members, counts, self.sizes = [np.zeros(0, np.int64)], [0], [0] * len(rows.sizes)
        for source in range(len(rows.sizes)):
            own = np.flatnonzero(sources == source)
            packs = self._as_prepared(own, source) or list(self._filled(own))
            members += packs
            counts += map(len, packs)
            self.sizes[source] = len(packs)
        self._members, self._bounds = np.concatenate(members), np.cumsum(counts)
        self.all_lengths = np.diff(np.append(0, rows.lengths(self._members).cumsum())[self._bounds])
        self.longest = int(self.all_lengths.max(initial=0))

    def __getitem__(self, index: int) -> Tokens:
        ids, trained = zip(*(self.rows[row] for row in self._rows_in(index)), strict=True)
        return np.concatenate(ids), np.concatenate(trained)

    def segments(self, index: int) -> list[Segment]:
        apart = [segment for row in self._rows_in(index) for segment in self.rows.segments(row)]
        inputs, targets = [each.inputs for each in apart], [each.targets for each in apart]
        return [Segment(np.concatenate(inputs), np.concatenate(targets))] if self._across_rows else apart

    def sources_of(self, indices: Indices) -> Indices:
        return self.rows.sources_of(self._members[self._bounds[indices]])

    def fingerprint(self) -> str:
        return f"{self.rows.fingerprint()} in packs of {self._seq_len}"

    def _filled(self, rows: Indices) -> Iterator[Indices]:
        for start in range(0, len(rows), _ROWS_TO_CHOOSE_FROM):
            choice = rows[start : start + _ROWS_TO_CHOOSE_FROM]
            yield from (choice[pack] for pack in knapsacks(self.rows.lengths(choice).tolist(), self._seq_len))

    def _as_prepared(self, rows: Indices, source: int) -> list[Indices]:
        """The packs that MindSpeed's files already hold, if they have any and all fit."""
        files = self.sources[source]
        if not len(rows) or not all(file.tally.formats == [PREPARED] and file.tally.split for file in files):
            return []
        later = np.concatenate([self._starts[self.files.index(file)] + file.continuations() for file in files])
        firsts = np.flatnonzero(~np.isin(self.selection[rows], later))
        fit = np.add.reduceat(self.rows.lengths(rows), firsts).max() <= self._seq_len
        return np.split(rows, firsts[1:]) if fit else []

    def _rows_in(self, index: int) -> Indices:
        return self._members[self._bounds[index] : self._bounds[index + 1]]
