"""Fine-tuning examples that each hold several rows."""

import bisect
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from anygauge.data.datasets.instruction_files import PREPARED
from anygauge.data.datasets.rows import Rows
from anygauge.data.examples import Segment, Tokens, as_segment
from anygauge.data.order import Indices, permute
from anygauge.job.data_keys import DataSection

_ROWS_TO_CHOOSE_FROM = 1000


def knapsacks(lengths: list[int], room: int) -> Iterator[list[int]]:
    """As in LLaMA-Factory, each takes the longest row that still fits, again and again; of equal ones, the last."""
    waiting = defaultdict[int, list[int]](list)
    for row, length in enumerate(lengths):
        waiting[length].append(row)
    distinct = sorted(waiting)
    while distinct:
        taken, left = [], room
        while fitting := bisect.bisect(distinct, left):
            taken.append(waiting[length := distinct[fitting - 1]].pop())
            left -= length
            if not waiting[length]:
                del distinct[fitting - 1]
        yield taken


def first_fits(lengths: list[int], room: int, bins: int) -> Iterator[list[int]]:
    """Each row goes into the first of the open packs that has room. When none has, all are closed."""
    left, packs = np.full(min(bins, len(lengths)), room), defaultdict[int, list[int]](list)
    for row, length in enumerate(lengths):
        if left[first := int((left >= length).argmax())] < length:
            yield from packs.values()
            left[:], packs, first = room, defaultdict(list), 0
        left[first] -= length
        packs[first].append(row)
    yield from packs.values()


class Packs(Rows):
    """No pack mixes sources."""

    def __init__(self, rows: Rows, data: DataSection, pad_id: int = 0) -> None:
        super().__init__(rows.name, rows.sources, rows.source_names, rows.selection)
        self.rows, self._data, self._across_rows = rows, data, data.attend_across_documents
        self._pad_id = pad_id
        sources = rows.sources_of(np.arange(len(rows)))
        members, counts, self.sizes = [np.zeros(0, np.int64)], [0], [0] * len(rows.sizes)
        for source in range(len(rows.sizes)):
            own = np.flatnonzero(sources == source)
            packs = self._as_prepared(own, source) or list(self._filled(own))
            members += packs
            counts += map(len, packs)
            self.sizes[source] = len(packs)
        self._members, self._bounds = np.concatenate(members), np.cumsum(counts)
        of_rows = np.diff(np.append(0, rows.lengths(self._members).cumsum())[self._bounds])
        self.all_lengths = np.maximum(of_rows, data.pad_packs_to or 0)
        self._padding = self.all_lengths - of_rows
        self.longest, self.tokens = int(self.all_lengths.max(initial=0)), int(self.all_lengths.sum())

    @property
    def longest_sequence(self) -> int:
        return self.longest if self._across_rows else max(self.rows.longest, int(self._padding.max(initial=0)))

    def __getitem__(self, index: int) -> Tokens:
        ids, trained = zip(*(self.rows[row] for row in self._rows_in(index)), *self._pads(index), strict=True)
        return np.concatenate(ids), np.concatenate(trained)

    def segments(self, index: int) -> list[Segment]:
        apart = [segment for row in self._rows_in(index) for segment in self.rows.segments(row)]
        apart += map(as_segment, self._pads(index))
        inputs, targets = [each.inputs for each in apart], [each.targets for each in apart]
        return [Segment(np.concatenate(inputs), np.concatenate(targets))] if self._across_rows else apart

    def sources_of(self, indices: Indices) -> Indices:
        return self.rows.sources_of(self._members[self._bounds[indices]])

    def fingerprint(self) -> str:
        return f"{self.rows.fingerprint()} in packs of {self._data.example_len}"

    def _filled(self, rows: Indices) -> Iterator[Indices]:
        room, bins = self._data.example_len, self._data.pack_bins
        if bins:
            rows = rows[permute(np.arange(len(rows)), len(rows), "packs")] if self._data.shuffle else rows
            yield from (rows[pack] for pack in first_fits(self.rows.lengths(rows).tolist(), room, bins))
            return
        at_once = max(len(rows), 1) if self._data.pad_packs_to else _ROWS_TO_CHOOSE_FROM
        for start in range(0, len(rows), at_once):
            choice = rows[start : start + at_once]
            yield from (choice[pack] for pack in knapsacks(self.rows.lengths(choice).tolist(), room))

    def _as_prepared(self, rows: Indices, source: int) -> list[Indices]:
        """The packs that MindSpeed's files already hold, if they have any and all fit."""
        files = self.sources[source]
        tallies = (file.tally for file in files)
        if not len(rows) or not all(
            each.holds_packs or (each.formats == [PREPARED] and each.split) for each in tallies
        ):
            return []
        later = np.concatenate([self._starts[self.files.index(file)] + file.continuations() for file in files])
        firsts = np.flatnonzero(~np.isin(self.selection[rows], later))
        fit = np.add.reduceat(self.rows.lengths(rows), firsts).max() <= self._data.example_len
        return np.split(rows, firsts[1:]) if fit else []

    def _pads(self, index: int) -> list[Tokens]:
        count = self._padding[index]
        return [(np.full(count, self._pad_id), np.zeros(count, bool))] if count else []

    def _rows_in(self, index: int) -> Indices:
        return self._members[self._bounds[index] : self._bounds[index + 1]]
