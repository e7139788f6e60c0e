"""Where a job takes up the run in its folder: at a checkpoint, or at the start."""

from dataclasses import replace

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.checkpoint.store import Checkpoint, Progress
from anygauge.parallel.world import World
from anygauge.training.best import forget_best
from anygauge.training.reporting.metrics import remove_events
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run import resume
from anygauge.training.run.preflight import Checked


def going_on(checked: Checked, run: RunFolder, world: World, reporter: Reporter) -> tuple[Checked, Checkpoint | None]:
    """Finds the checkpoint, and lays out the data from there. It changes nothing in the folder."""
    inputs, record, earlier, checkpoint = checked.inputs, checked.record, checked.earlier, None
    if earlier:
        checkpoint = resume.checkpoint_to_resume(run, earlier, inputs.model, record.steps, world, reporter)
    if earlier and checkpoint:
        resume.refuse_skips_in_the_past(earlier, record, checkpoint.progress.step)
        record.id, record.began_in_format, record.parent = earlier.id, earlier.began_in_format, earlier.parent
        record.rewinds, record.skipped = earlier.rewinds, earlier.skipped
    if (step := checkpoint.progress.step if checkpoint else 0) != inputs.start:  # the latest one was damaged
        inputs = replace(inputs, start=step)
    record.steps, record.legs = inputs.steps, inputs.stored_legs()
    return replace(checked, inputs=inputs), checkpoint


def take_up(run: RunFolder, checkpoint: Checkpoint | None, checked: Checked, reporter: Reporter) -> Progress:
    """The first write to the folder. Everything that could refuse the job has passed."""
    earlier, record = checked.earlier, checked.record
    if checkpoint is None or earlier is None:
        if earlier is not None:
            reporter.note("The earlier attempt left no checkpoint, so the run starts again. See checkpoint.every.")
        remove_events(run)
        run.clear(reporter.warn)
        run.write_record(record)
        return Progress()
    progress = resume.own_progress(checkpoint, record)
    reporter.note(f"Resuming after step {progress.step:,} of {record.steps:,}.")
    for change in resume.changes(earlier, record):
        reporter.warn(f"Going on although {change}.")
    resume.warn_of_data(earlier, checked.inputs, reporter)
    schedule = record.job.schedule
    if record.steps > earlier.steps and not (
        schedule.shape == "constant" or schedule.end_step or schedule.end_examples
    ):
        reporter.note(f"The learning rate now follows the schedule of a {record.steps:,}-step run.")
    if not resume.follows_the_same(earlier, record):
        forget_best(progress)
    run.write_record(record)
    return progress
