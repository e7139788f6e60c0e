"""Opens the run and the checkpoint that a steering command names."""

from pathlib import Path

from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.checkpoint.store import Checkpoint, DamagedCheckpoint
from anygauge.job.errors import InputError
from anygauge.job.schema import Job


def open_run(path: Path) -> tuple[RunFolder, Record]:
    run = RunFolder(path)
    if (record := run.read_record()) is None:
        raise InputError(f"{path} is not a run. Give the `output` of one.")
    return run, record


def whole_checkpoint(run: RunFolder, step: int, role: str = "") -> Checkpoint:
    if step not in run.checkpoints.steps():
        raise InputError(f"{run.path} has no checkpoint of step {step}. {run.checkpoints.listing()}")
    try:
        (checkpoint := Checkpoint(run.checkpoints.path(step))).verify(role=role)
    except DamagedCheckpoint as damage:
        raise InputError(f"{run.checkpoints.path(step)} is damaged: {damage}. {run.checkpoints.listing()}") from None
    return checkpoint


def job_in(run: RunFolder, record: Record) -> Job:
    """The run may have been moved since it noted its `output`."""
    folder = run.path.absolute()
    return record.job.model_copy(update={"output": str(folder.parent if record.job.launch.groups > 1 else folder)})
