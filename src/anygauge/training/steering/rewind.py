"""The `rewind` command."""

from contextlib import closing
from itertools import pairwise
from pathlib import Path

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.data.legs import DataLeg
from anygauge.job.errors import InputError
from anygauge.job.schema import Job
from anygauge.job.step_ranges import Steps, asked_ranges, listed, ranges_of, up_to, written
from anygauge.training.reporting.metrics import MetricsLog, check_metrics, last_value
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.steering.decisions import go_back, skip_in
from anygauge.training.steering.finding import job_in, open_run, whole_checkpoint

_NOTHING = "none"


def rewind(path: Path, to: int | None, skip: Steps, reporter: Reporter) -> Job:
    ranges = [] if skip == _NOTHING else asked_ranges(skip, "--skip")
    if to is None and not ranges:
        raise InputError("Give --to, the step to go back to, or --skip, the steps to go back before and pass over.")
    open_run(path)
    with RunFolder(path).claimed():
        run, record = open_run(path)
        step = _target(run, to, ranges, record.steps)
        progress = whole_checkpoint(run, step).progress
        check_metrics(run)
        reached = max(record.saved_step, int(last_value(run, "step") or 0))
        if step == record.steps:
            raise InputError(f"Step {step:,} is the last of {path}, so there is nothing to go back over.")
        if skip == _NOTHING:
            record.skipped = up_to(record.skipped, step)
            record.job.train.skip_steps = up_to(record.job.train.skip_steps, step)
        legs = list(map(DataLeg.parse, record.legs))
        record.job = job_in(run, record)
        skip_in(record, ranges)
        aside = go_back(run, record, step, reached, skip=written(ranges))
        with closing(MetricsLog(run, progress)) as metrics:
            metrics.plot()
    reporter.note(f"{path} is back at step {step:,}. What it had up to step {reached:,} is kept in {aside.path}.")
    if ahead := [each for each in ranges_of(record.job.train.skip_steps) if each[-1] > step]:
        reporter.note(f"It will skip the steps {listed(ahead)}.")
    if changed := [new.after for old, new in pairwise(legs) if new.after > step and new.sources != old.sources]:
        reporter.warn(
            f"Its data changed after step {changed[0]:,}, and its job would take today's from step {step + 1:,} on. To "
            "repeat the steps between, train with the earlier data keys and --accept-changes."
        )
    reporter.note("Run its train command again to go on.")
    return record.job


def _target(run: RunFolder, to: int | None, skip: list[range], steps: int) -> int:
    first = min((each.start for each in skip), default=None)
    if any(each[-1] > steps for each in skip):
        raise InputError(f"--skip: {run.path} has only {steps:,} steps.")
    if to is not None:
        if first is not None and first <= to:
            raise InputError(f"Step {first:,} can't be skipped from step {to:,}. Leave out --to, or lower it.")
        return to
    if not (earlier := [step for step in run.checkpoints.steps() if step < (first or 0)]):
        raise InputError(
            f"{run.path} has no checkpoint before step {first:,}. {run.checkpoints.listing()} "
            f"To start again without those steps, train with train.skip_steps={listed(skip)} and another output."
        )
    return earlier[-1]
