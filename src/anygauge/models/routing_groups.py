"""Which of a pack's tokens a router takes together. Unless the segments say more, that is each segment's."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from anygauge.models.pack import WholePack

# Among a segment's extras: where it starts in its example, that example's place in its group, and the length of a part.
START, MEMBER, PART = "start", "member", "part"
FOLD = "fold"  # the number of parts, if the first goes with the last and so on. Else 0


class RoutingGroups(NamedTuple):
    """Each has a number for every place in the whole pack."""

    groups: NDArray[np.int64]
    pools: NDArray[np.int64]  # the same part of each example of a group
    turns: NDArray[np.int64]  # within the pool: by position, and then by example

    @classmethod
    def of(cls, whole: WholePack) -> Self:
        if START not in whole.by_segment:
            return cls(whole.segments, whole.segments, whole.positions)
        filler = 0, len(whole.lengths) - len(whole.examples)
        marks = [np.pad(whole.by_segment[key], filler).astype(np.int64) for key in (START, MEMBER, PART, FOLD)]
        start, member = marks[:2]
        groups = np.cumsum((start == 0) & (member == 0)) - 1
        members = np.bincount(groups, start == 0).astype(np.int64)[groups]
        start, member, part, fold, groups, members = (each[whole.segments] for each in (*marks, groups, members))
        parts, positions = np.divmod((start + whole.positions) * whole.real, part.clip(min=1))
        is_late = (fold > 0) & (2 * parts >= fold)
        parts, positions = np.where(is_late, fold - 1 - parts, parts), positions + part * is_late
        pools = np.unique(groups * len(parts) + parts, return_inverse=True)[1]
        return cls(groups, pools, positions * members + member)
