"""Which checkpoints stay on disk: the latest, the milestones, and the best that each of them knows of."""

import bisect
from collections import deque
from dataclasses import dataclass

from anygauge.checkpoint.store import Checkpoint, Checkpoints, DamagedCheckpoint, Progress


@dataclass(frozen=True)
class Spared:
    """What stays beside the latest checkpoints."""

    milestones: frozenset[int] = frozenset()
    milestone_every: int | None = None
    reach: int = 0  # how many steps a rewind after the next one may have to undo

    def is_milestone(self, step: int) -> bool:
        return step in self.milestones or bool(self.milestone_every and step % self.milestone_every == 0)


class Retention:
    """It lists the folder once and reads each index at most once, so a save costs the same however many stay."""

    def __init__(self, checkpoints: Checkpoints, keep: int, spared: Spared | None = None) -> None:
        self._checkpoints, self._keep, self._spared = checkpoints, keep, spared or Spared()
        self._unread = deque(checkpoints.steps())
        self._latest: dict[int, int | None] = {}  # each with its best step
        self._older: set[int] = set()
        self._for_ever: set[int | None] = set()

    def prune(self, saved: Progress) -> None:
        """Any checkpoint past the one just saved is damaged, and stays until the run has passed it."""
        while self._unread and self._unread[0] <= saved.step:
            step = self._unread.popleft()
            try:
                self._note(step, Checkpoint(self._checkpoints.path(step)).progress)
            except DamagedCheckpoint:
                self._older.add(step)
        self._note(saved.step, saved)
        self._older.discard(saved.step)
        if len(self._latest) > self._keep:
            steps = sorted(self._latest)
            out_of_reach = max(0, bisect.bisect_right(steps, saved.step + 1 - self._spared.reach) - 1)
            for step in steps[: -self._keep][:out_of_reach]:
                del self._latest[step]
                self._older.add(step)
        for step in self._older.difference(self._latest.values()) if self._older else ():
            if step not in self._for_ever and not self._spared.is_milestone(step):
                self._checkpoints.remove(step)
            self._older.remove(step)

    def _note(self, step: int, progress: Progress) -> None:
        """A checkpoint that was saved as a milestone stays one, whatever a later job says."""
        self._latest[step] = progress.best_step
        if progress.last_milestone == step or self._spared.is_milestone(step):
            self._for_ever |= {step, progress.best_step}
