"""What a run writes while it trains: the lines of its metrics, and its checkpoints."""

from dataclasses import dataclass
from typing import Literal

from anygauge.checkpoint.retention import Spared
from anygauge.checkpoint.run_folder import RunFolder
from anygauge.checkpoint.saver import Saver
from anygauge.checkpoint.store import Progress, Tensors
from anygauge.data.order import interval
from anygauge.job.schema import Job
from anygauge.metrics.answer import Response
from anygauge.parallel.world import World
from anygauge.training.reporting.answers import write_answers
from anygauge.training.reporting.metrics import Line, Metrics
from anygauge.training.reporting.reporter import Reporter


def spared_checkpoints(job: Job, steps: int) -> Spared:
    every = job.checkpoint.milestone_every
    reach = job.train.spike_skip if job.train.spike_sigmas else 0
    return Spared(frozenset(job.checkpoint.milestones), interval(every, steps) if every else None, reach)


@dataclass
class RunWriter:
    folder: RunFolder
    keep: int | Literal["all"]
    spared: Spared
    metrics: Metrics
    reporter: Reporter
    world: World

    def __post_init__(self) -> None:
        self.saver = Saver(self.folder.checkpoints, self.keep, self.world, self.spared)

    def log_step(self, line: Line, to_file: bool) -> None:
        if to_file:
            self.metrics.write(line)
        self.reporter.stepped(line, to_file)

    def log_evaluation(self, line: Line) -> None:
        self.metrics.write(line)
        self.reporter.evaluated(line)

    def keep_answers(self, answers: dict[str, list[Response]], progress: Progress) -> None:
        if answers and self.world.leads:
            write_answers(self.folder, answers, progress)

    def save(self, progress: Progress, tensors: Tensors, ending: bool) -> None:
        """Every rank must call this together."""
        self.metrics.sync()
        if self.spared.is_milestone(progress.step):
            progress.last_milestone = progress.step
        self.saver.save(progress, tensors, training_goes_on=not ending)
        self.world.gather(None)  # a rank that had to wait for the disk must not run the others into their time limit

    def go_back(self, progress: Progress) -> None:
        """Once the later checkpoints have been set aside."""
        self.metrics.go_back(progress)
        self.saver.look_again()

    def what_is_kept(self, together: bool = True) -> str:
        """A sentence for a failure's message. A rank that fails alone can't wait for the others' part of a save."""
        checkpoints = self.folder.checkpoints
        if together or self.world.size == 1:
            self.saver.wait()
        steps = self.world.from_leader(checkpoints.steps) if together else checkpoints.steps()
        return f"The last good checkpoint is {checkpoints.path(steps[-1])}." if steps else "Nothing was saved."
