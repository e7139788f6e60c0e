"""Takes a run's folder back to a checkpoint, and records that. The command and a run that has spiked both do."""

import time
from typing import Any

from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.job.step_ranges import ranges_of, written


def skip_in(record: Record, ranges: list[range]) -> None:
    """They go into its job, so that job.yaml repeats the run, and beside it, for the command that the user repeats."""
    record.skipped = written([*ranges_of(record.skipped), *ranges])
    record.job.train.skip_steps = written([*ranges_of(record.job.train.skip_steps), *ranges])


def go_back(run: RunFolder, record: Record, step: int, reached: int, **facts: Any) -> RunFolder:
    """Returns where the later checkpoints are now.

    The record is written last. After a kill before that, the run is only behind, and has decided nothing.
    """
    aside = run.set_aside_after(step)
    folder = aside.path.relative_to(run.path).as_posix()
    record.rewinds.append({"from": reached, "to": step, **facts, "kept_in": folder, "time": round(time.time(), 3)})
    record.finished = False
    run.write_record(record)
    return aside
