"""A run's folder: who may write to it, and the record of what it was started with."""

import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anygauge.checkpoint.model_files import ModelFiles, Warn
from anygauge.checkpoint.store import Checkpoints
from anygauge.job.documents import json_text, read_json_object
from anygauge.job.errors import InputError
from anygauge.job.load import build_job, job_yaml
from anygauge.job.places import (
    UNFINISHED,
    atomic_folder,
    is_scratch,
    remove_if_empty,
    removing_if_left_empty,
    scratch_name,
    sweep_drafts,
    take_lock,
    user_path,
    write_atomically,
)
from anygauge.job.run_inputs import RunInputs
from anygauge.job.schema import Job
from anygauge.models.source import RUN_CHECKPOINTS, RUN_MODEL, RUN_RECORD, checkpoint_path

FORMAT = 3

_LOCK, _NEXT_CHOICES, _MODEL_FILES, _REFERENCES = ".lock", ".next-choices.json", ".model-files.json", "references.npz"
_TEMPLATE, _ANSWERS = ".template.jinja", "eval_answers.jsonl"
_FOLDERS = (RUN_CHECKPOINTS, RUN_MODEL, "tensorboard", "traces")
_FILES = ("metrics.jsonl", "loss.png", "ranks.json", "job.yaml", "samples.jsonl", _ANSWERS, _REFERENCES, _TEMPLATE)
_TRACE = re.compile(r"step-\d+-rank-\d+\.json")
_OPENINGS = {RUN_RECORD: rb'\{\s+"format": \d+,\s+"job": ', "job.yaml": rb"version: 1\s+output: .*\s+model:\s+source: "}


@dataclass
class Record:
    """run.json. It repeats the job because job.yaml is there to be edited and run."""

    job: Job
    steps: int
    fingerprints: dict[str, str | None]  # of the inputs, by the words that name them in a message
    choices: dict[str, Any]  # what `auto` became, and on which layout
    finished: bool = False
    batch_basis: int | None = None  # if a dialect worked the batch size out from the number of ranks
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # the same through every resume
    test_data: str | None = None  # its fingerprint, from format 2 on. A change calls only for a new score
    began_in_format: int = FORMAT
    data_facts: dict[str, Any] | None = None  # what `model/` needs to know of the data, from format 2 on
    template_text: str | None = None  # of the file that `data.template` names. It is written apart, and not read
    # From format 3 on.
    legs: list[dict[str, Any]] = field(default_factory=list)  # how its steps take their examples: see data/legs.py
    rewinds: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[int | str] = field(default_factory=list)  # the steps that those have added to `train.skip_steps`
    parent: dict[str, Any] | None = None  # of a branch
    set_aside: bool = False  # by a rewind, and not trained since. Its job's `output` is the run that went back
    saved_step: int = 0  # of the latest checkpoint, when this was read. It is not written


def record_of(name: str | os.PathLike[str]) -> Record | None:
    """Of a run, or of a checkpoint's run, to use its result. Its job has the template that was trained with."""
    checkpoint = checkpoint_path(os.fspath(name))
    run = RunFolder(checkpoint.parent.parent if checkpoint else user_path(name))
    if (record := run.read_record()) and record.job.data.template_file:  # which may have changed or gone
        record.job.data.template = str(run.path.absolute() / _TEMPLATE)
    return record


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / RUN_MODEL
        self.model_files = ModelFiles(self.model, path / _MODEL_FILES)
        self.events = path / "tensorboard"
        self.metrics = path / "metrics.jsonl"
        self.answers = path / _ANSWERS
        self.references = path / _REFERENCES
        self.traces = path / "traces"
        self.logs = path / "logs"  # not among the contents: users keep their scheduler's logs there too
        self.checkpoints = Checkpoints(path / RUN_CHECKPOINTS)
        self.inputs = RunInputs(path)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder against other runs. If no run starts in a new folder, it is taken away again."""
        self.refuse_other_peoples_files()
        with removing_if_left_empty(self.path):
            lock = take_lock(
                self.path / _LOCK,
                f"Another run is using {self.path}. Wait for it, or choose another output.",
                lambda reason: f"Can't write to {self.path}: {reason}. Choose another output.",
            )
            try:
                self._check_folders()
                self._sweep()
                yield
            finally:
                if not (self.path / RUN_RECORD).exists():
                    with suppress(OSError):
                        (self.path / _LOCK).unlink()
                lock.release()

    @contextmanager
    def tidied_afterwards(self) -> Iterator[None]:
        """For a process whose child claims the folder, and may be killed before it can tidy up."""
        with removing_if_left_empty(self.path):
            try:
                yield
            finally:
                with suppress(InputError, OSError), self.claimed():
                    pass

    @contextmanager
    def sign(self) -> Iterator[str]:
        """The name of a file that is here for a moment, and in no other folder."""
        (file := scratch_name(self.path)).touch()
        try:
            yield file.name
        finally:
            file.unlink()

    def owns(self, path: Path) -> bool:
        """Whether the run may replace this file or folder."""
        path, own = path.resolve(), self.path.resolve()
        return path == self.model.resolve() or any(path.is_relative_to(own / name) for name in (*_FOLDERS, *_FILES))

    def has_trained(self) -> bool:
        return bool(self.checkpoints.steps()) or self.model_files.exist() or b'"lr"' in _opening(self.metrics)

    def read_record(self) -> Record | None:
        if not (self.path / RUN_RECORD).exists():
            return None
        try:
            values = read_json_object(self.path / RUN_RECORD)
        except InputError as error:
            raise InputError(f"{error} To train from the start instead, add --overwrite.") from None
        try:
            if (version := values.pop("format")) > FORMAT:
                raise InputError(f"{self.path} was written by a newer anygauge. Upgrade to open it.")
            job = self.inputs.with_own(build_job(values.pop("job")))
            saved_step = max(self.checkpoints.steps(), default=0)
            return Record(job, **{"began_in_format": version} | values, saved_step=saved_step)
        except (KeyError, TypeError):
            raise InputError(f"{self.path / RUN_RECORD} is not the record of a run. Choose another folder.") from None

    def write_record(self, record: Record) -> None:
        values = {"format": FORMAT} | vars(record) | {"job": record.job.model_dump(mode="json")}
        del values["template_text"], values["saved_step"]
        self.write_json(RUN_RECORD, values)
        if record.template_text:
            write_atomically(self.path / _TEMPLATE, record.template_text)
        write_atomically(self.path / "job.yaml", job_yaml(record.job))
        (self.path / _NEXT_CHOICES).unlink(missing_ok=True)
        self.inputs.sweep([record.job])

    def write_next_choices(self, choices: dict[str, Any]) -> None:
        """What `auto` is to mean from the next start on. Any rank may say so, even before the run has a record."""
        self.write_json(_NEXT_CHOICES, {"format": FORMAT} | choices)

    def read_next_choices(self) -> dict[str, Any]:
        with suppress(InputError):
            return read_json_object(self.path / _NEXT_CHOICES)
        return {}

    def write_json(self, name: str, value: Any) -> None:
        write_atomically(self.path / name, json_text(value))

    def clear(self, warn: Warn) -> None:
        """Removes what a run wrote but for its events, and nothing that a user keeps beside or among that."""
        for step in self.checkpoints.steps():
            self.checkpoints.remove(step)
        self.model_files.remove(warn)
        traces = [file for file in self.traces.glob("*") if _TRACE.fullmatch(file.name)]
        for file in (*traces, *(self.path / name for name in _FILES)):
            file.unlink(missing_ok=True)
        for name in _FOLDERS:
            remove_if_empty(self.path / name)

    def set_aside_after(self, step: int) -> "RunFolder":
        """Moves the model and the later checkpoints into a run folder of their own, with the records and the inputs.

        That lies among the checkpoints, which may be on another disk than the rest.
        """
        paths = (self.checkpoints.folder / "rewound" / str(number) for number in itertools.count(1))
        aside = RunFolder(next(path for path in paths if not os.path.lexists(path)))
        with atomic_folder(aside.path) as draft:
            for file in filter(Path.is_file, (self.path / name for name in _FILES)):
                shutil.copyfile(file, draft / file.name)
            RunFolder(draft).write_json(RUN_RECORD, read_json_object(self.path / RUN_RECORD) | {"set_aside": True})
            self.inputs.share_with(RunInputs(draft))
        self.model_files.move_to(aside.model_files)
        for later in reversed([each for each in self.checkpoints.steps() if each > step]):
            aside.checkpoints.folder.mkdir(exist_ok=True)
            self.checkpoints.path(later).rename(aside.checkpoints.path(later))
        return aside

    def _sweep(self) -> None:
        """Removes what a killed run left half-written. An export may be drafting here too."""
        self.checkpoints.sweep()
        for folder in (self.path, self.checkpoints.folder, self.model):
            sweep_drafts(folder)
        for file in self.path.glob(f"{UNFINISHED}*"):
            if is_scratch(file) and file.is_file() and not file.suffix:
                file.unlink(missing_ok=True)

    def _check_folders(self) -> None:
        """Any of them may be a link to another disk. If it leads nowhere, that must not show only at the end."""
        for folder in filter(os.path.lexists, (self.path / name for name in _FOLDERS)):
            try:
                Path(os.path.realpath(folder)).mkdir(exist_ok=True)
            except OSError as error:
                raise InputError(f"Can't use {folder} as a folder: {error.strerror}. Mend or move it.") from None

    def refuse_other_peoples_files(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output: {self.path} is a file. Choose a folder.")
        if self._has_our_record():
            return
        for path in (self.path / name for name in (RUN_RECORD, *_FOLDERS, *_FILES)):
            awaits_us = path.name in _FOLDERS and path.is_symlink() and not any(path.glob("*"))
            if os.path.lexists(path) and not awaits_us:
                raise InputError(
                    f"output: {self.path} is not a run folder, and a run would replace its {path.name}. Choose another."
                )

    def _has_our_record(self) -> bool:
        """A damaged one is known by how it, or the job beside it, begins."""
        if not (self.path / RUN_RECORD).exists():
            return False
        try:
            return "fingerprints" in read_json_object(self.path / RUN_RECORD)
        except InputError:
            return any(re.match(start, _opening(self.path / name)) for name, start in _OPENINGS.items())


def _opening(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(2**16)
    return b""
