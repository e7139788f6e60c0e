"""Gives a run its own copies of the inputs that may not last, before any rank starts to read them."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.job.errors import InputError, first_line
from anygauge.job.hashes import name_of
from anygauge.job.load import run_folder
from anygauge.job.places import atomic_folder, remove_if_empty, removing_if_left_empty, user_path
from anygauge.job.run_inputs import is_copy, names_in, python_rows
from anygauge.job.schema import Job
from anygauge.launch import process
from anygauge.launch.launchers import is_first_rank
from anygauge.models.source import checkpoint_path
from anygauge.serving.starting_model import Start, find_start, start_names, with_start
from anygauge.training.reporting.reporter import Reporter

_LOCK = ".lock"


@contextmanager
def with_kept_inputs(job: Job, overwrite: bool, reporter: Reporter) -> Iterator[Job]:
    """Yields the job as it names the copies. If it is refused, they go again."""
    run, named = RunFolder(run_folder(job)), job
    earlier = [] if overwrite else [Path(name) for each in _recorded(run) for name in names_in(each)]
    new: dict[Path, Start] = {}
    for key, name in start_names(named).items():
        place = Path(os.path.abspath(checkpoint_path(name) or user_path(name)))  # noqa: PTH100
        prefix = f"start-{name_of([str(place)])[:8]}-"
        # A run keeps to its copy, whatever has become of the checkpoint or the adapter since.
        if copy := next((each for each in earlier if each.name.startswith(prefix) and each.is_dir()), None):
            job = with_start(job, key, copy)
        elif start := find_start(named, key) or _of_another_run(place, run):
            if run.owns(place) or place.resolve() == run.path.resolve():
                raise InputError(f"The job reads {name}, which its own run would replace. Choose another output.")
            new[copy := run.inputs.folder / (prefix + start.digest[:16])] = start
            job = with_start(job, key, copy)
    if not (new or python_rows(job)):
        yield job
        return
    run.refuse_other_peoples_files()
    with removing_if_left_empty(run.path):
        try:
            yield _written(job, new, run, reporter)
        except BaseException:
            if is_first_rank():
                _tidy(run, named)
            raise


def _of_another_run(place: Path, run: RunFolder) -> Start | None:
    """That run removes its copy when it is overwritten."""
    if not (is_copy(place) and place.is_dir()) or place.resolve().parent == run.inputs.folder.resolve():
        return None

    def write(folder: Path) -> None:
        with atomic_folder(folder) as draft:
            shutil.copytree(place, draft, dirs_exist_ok=True)

    return Start(str(place), name_of([place.name]), False, write)


def _written(job: Job, new: dict[Path, Start], run: RunFolder, reporter: Reporter) -> Job:
    """Of the processes that a launcher has started, one writes while the others wait."""
    try:
        with FileLock(run.inputs.folder / _LOCK):
            for copy, start in new.items():
                if not copy.exists():
                    with run.claimed():  # so that a folder which the run can't have is refused first
                        reporter.note(_announcement(start, copy))
                        process.has_computed = True
                        start.write(copy)
            return run.inputs.with_rows(job)
    except OSError as error:
        raise InputError(
            f"Can't keep the run's inputs in {run.inputs.folder}: {first_line(error)}. Choose another output."
        ) from None


def _announcement(start: Start, copy: Path) -> str:
    if not start.merges:
        return f"Copying {start.name} to {copy}, so that this run outlasts it."
    return (
        f"Merging the adapter {start.name} into a copy of its base, in {copy}. "
        "To continue the adapter itself, with no copy, give it as lora.adapter in place of model.source."
    )


def _recorded(run: RunFolder) -> list[Job]:
    """The run itself tells of a record that it can't read."""
    with suppress(InputError, OSError):
        return [record.job] if (record := run.read_record()) else []
    return []


def _tidy(run: RunFolder, named: Job) -> None:
    """Unless another run holds the folder, or its record can't say what it needs."""
    with suppress(InputError, OSError), run.claimed():
        record = run.read_record()
        run.inputs.sweep([named, record.job] if record else [named])
        if os.listdir(run.inputs.folder) == [_LOCK]:  # noqa: PTH208
            (run.inputs.folder / _LOCK).unlink()
        remove_if_empty(run.inputs.folder)
