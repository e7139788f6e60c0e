"""A run's `inputs/`: its own copies of what may be gone by the time that it resumes.

Those are rows that came from Python, and a model or an adapter that was made for the run to start from. Each is named
by its content, so adding one changes nothing of a run that the folder already holds.
"""

import fnmatch
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from anygauge.job.data_keys import SOURCE_KEYS
from anygauge.job.places import link_or_copy, new_files, remove, removing_if_left_empty, sweep_drafts, user_path
from anygauge.job.schema import Job

_FOLDER = "inputs"
_ROWS = re.compile(r"rows-[0-9a-f]{16}\.(jsonl|arrow)")
_START = re.compile(r"start-[0-9a-f]{8}-[0-9a-f]{16}")


class RunInputs:
    def __init__(self, run: Path) -> None:
        self.folder = run.absolute() / _FOLDER

    def with_rows(self, job: Job) -> Job:
        """Copies in the rows that came from Python, for this run or another. The job then names the copies."""

        def kept(name: str) -> str:
            if not _ROWS.fullmatch((file := user_path(name)).name):
                return name
            if not (self.folder / file.name).exists():
                with new_files(self.folder) as draft:
                    shutil.copyfile(file, draft / file.name)
            return str(self.folder / file.name)

        return _renamed(job, kept)

    @contextmanager
    def undoing_on_failure(self) -> Iterator[None]:
        before = set(self.folder.glob("*"))
        with removing_if_left_empty(self.folder):
            try:
                yield
            except BaseException:
                for copy in filter(is_copy, set(self.folder.glob("*")) - before):
                    remove(copy)
                raise

    def own(self, name: str) -> str:
        """This run's copy, if that is what the name stands for. The run may have been moved since it was noted."""
        copy = self.folder / Path(name).name
        return str(copy) if is_copy(copy) and copy.exists() else name

    def with_own(self, job: Job) -> Job:
        return _renamed(job, self.own)

    def share_with(self, other: "RunInputs") -> None:
        for copy in filter(is_copy, self.folder.glob("*")):
            other.folder.mkdir(exist_ok=True)
            if copy.is_dir():
                shutil.copytree(copy, other.folder / copy.name, copy_function=link_or_copy)
            else:
                link_or_copy(copy, other.folder / copy.name)

    def sweep(self, jobs: Iterable[Job]) -> None:
        """Removes the copies that none of the jobs reads."""
        sweep_drafts(self.folder)
        names = (name for job in jobs for name in names_in(job))
        read, folder = [os.path.realpath(user_path(name)) for name in names], self.folder.resolve()
        for copy in filter(is_copy, folder.glob("*")) if str(folder) not in read else ():
            if not any(Path(each).is_relative_to(copy) or fnmatch.fnmatch(str(copy), each) for each in read):
                remove(copy)


def names_in(job: Job) -> list[str]:
    """Of the models and the data that it reads."""
    data = (entry.source for key in SOURCE_KEYS for entry in job.data.entries(key))
    return list(filter(None, (job.model.source, job.model.tokenizer, job.lora.adapter if job.lora else None, *data)))


def python_rows(job: Job) -> list[Path]:
    return [path for path in map(Path, names_in(job)) if _ROWS.fullmatch(path.name)]


def has_unkept_rows(job: Job) -> bool:
    return any(path.parent.name != _FOLDER for path in python_rows(job))


def is_copy(path: Path) -> bool:
    return bool(_ROWS.fullmatch(path.name) or _START.fullmatch(path.name))


def _renamed(job: Job, rename: Callable[[str], str]) -> Job:
    if not any(is_copy(Path(name)) for name in names_in(job)):
        return job
    job = job.model_copy(deep=True)
    job.data = job.data.with_sources(lambda key, place, entry: {"source": rename(entry.source)})
    job.model.source = rename(job.model.source)
    if job.lora and job.lora.adapter:
        job.lora.adapter = rename(job.lora.adapter)
    return job
