"""Goes back before a spike of the loss, and skips the data that led up to it, as PaLM's authors did (arXiv:2204.02311).

Which steps are skipped follows from the losses alone. The checkpoint that happens to be there decides only how many
steps are taken twice, so the result is that of a job that had those `train.skip_steps` from the start.
"""

import itertools
import math
from dataclasses import dataclass
from statistics import fmean, pstdev

from anygauge.checkpoint.run_folder import Record
from anygauge.checkpoint.store import Progress
from anygauge.job.errors import RunError
from anygauge.job.step_ranges import listed, written
from anygauge.training.learner import Learner
from anygauge.training.run.inputs import Inputs
from anygauge.training.run.resume import own_progress
from anygauge.training.run.writer import RunWriter
from anygauge.training.steering.decisions import go_back, skip_in

_WINDOW, _FEWEST_LOSSES = 128, 16
_MOST_IN_A_ROW = 5


def is_spike(loss: float, recent: list[float], sigmas: float) -> bool:
    if not math.isfinite(loss) or len(recent) < _FEWEST_LOSSES:
        return not math.isfinite(loss)
    mean = fmean(recent)
    return loss > mean + sigmas * max(pstdev(recent), 1e-3 * abs(mean))  # a level loss still differs by rounding


@dataclass
class SpikeWatch:
    """Every rank sees the same losses, and so takes the same decision."""

    inputs: Inputs
    record: Record
    learner: Learner
    writer: RunWriter

    def rewinds(self, progress: Progress, loss: float) -> bool:
        """After the step that `progress` has reached. If it returns true, that is an earlier one now."""
        step, course = progress.step, self.inputs.course
        if not (sigmas := self.inputs.job.train.spike_sigmas):
            progress.recent_losses = []
            return False
        # Another mixture has another level.
        is_new = course.leg_of(step).after >= progress.recent_losses_end
        recent = [] if is_new else progress.recent_losses
        if is_spike(loss, recent, sigmas) and self._rewind(progress, loss):
            return True
        progress.recent_losses = [*recent, loss][-_WINDOW:] if math.isfinite(loss) else recent
        progress.recent_losses_end = step
        return False

    def _rewind(self, progress: Progress, loss: float) -> bool:
        writer, record, step = self.writer, self.record, progress.step
        run, world = writer.folder, writer.world
        writer.saver.wait()
        first = step - self.inputs.job.train.spike_skip + 1
        steps = [each for each in world.from_leader(run.checkpoints.steps) if self._same_data_from(step) <= each < step]
        # The newest one before the steps to skip, or else the oldest among them.
        usable = [each for each in steps if each < first][::-1] + [each for each in steps if each >= first]
        if (checkpoint := run.checkpoints.first_whole(usable, world, writer.reporter.warn)) is None:
            writer.reporter.warn(f"The loss spiked to {loss:.4g} in step {step:,}, with no checkpoint to go back to.")
            return False
        self._stop_if_futile(step)
        target = checkpoint.progress.step
        skip = [range(max(first, target + 1), step + 1)]
        skip_in(record, skip)
        facts = {"skip": written(skip), "spike": loss if math.isfinite(loss) else None}
        if world.leads:
            go_back(run, record, target, step, **facts)
        record.rewinds = world.from_leader(lambda: record.rewinds)
        writer.reporter.warn(
            f"The loss spiked to {loss:.4g} in step {step:,}. Going back to step {target:,}, to skip {listed(skip)}."
        )
        self.learner.restore(checkpoint)
        vars(progress).update(vars(own_progress(checkpoint, record)))
        writer.go_back(progress)
        world.gather(None)  # reading has no time limit
        return True

    def _same_data_from(self, step: int) -> int:
        """The steps before that took their examples from other sources than this job has read."""
        legs = [leg for leg in self.inputs.course.legs if leg.after < step]
        return min(leg.after for leg in itertools.takewhile(lambda leg: leg.sources == legs[-1].sources, legs[::-1]))

    def _stop_if_futile(self, step: int) -> None:
        spikes = [each["from"] for each in self.record.rewinds if "spike" in each][-_MOST_IN_A_ROW:]
        gaps = [later - earlier for earlier, later in itertools.pairwise([*spikes, step])]
        if len(spikes) == _MOST_IN_A_ROW and all(abs(gap) <= _FEWEST_LOSSES for gap in gaps):
            raise RunError(
                f"The loss spiked again in step {step:,}, soon after each of {_MOST_IN_A_ROW} rewinds. "
                f"{self.writer.what_is_kept()}\nSee `anygauge documents` for that step's data. Then skip more with "
                "`anygauge rewind`, raise train.spike_sigmas, or lower optimizer.lr."
            )
