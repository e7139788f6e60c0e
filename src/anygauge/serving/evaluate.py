"""Scores a saved model on its run's held-out data, or on other files."""

from pathlib import Path

from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.data.dataset import Dataset, load_datasets, load_val_files
from anygauge.devices.device import choose_compute
from anygauge.job.errors import InputError
from anygauge.job.load import Overrides, build_job, parse_overrides
from anygauge.job.schema import Job
from anygauge.serving.saved_model import SavedModel
from anygauge.training.evaluation import Score, evaluated_rows, score
from anygauge.training.inputs import TRAINING_DATA
from anygauge.training.memory import fastest_tokens
from anygauge.training.reporter import Reporter
from anygauge.training.summary import warn_of_cut_rows

_KEYS = (
    "data.val",
    "data.seq_len",
    "data.template",
    "data.train_on",
    "train.precision",
    "train.eval_batches",
    "train.batch_size",
    "parallel.micro_batch_tokens",
    "launch.device",
)


def evaluate(name: str, overrides: Overrides, reporter: Reporter) -> dict[str, Score]:
    record = RunFolder(Path(name).expanduser()).read_record()
    saved = SavedModel.find(name)
    job = _job(name, record, overrides)
    datasets = _held_out(job, record, saved, reporter)
    compute = choose_compute(job.launch, job.train.precision)
    for note in compute.notes:
        reporter.note(note)
    model = saved.load(compute)
    budget = fastest_tokens(compute) if job.parallel.micro_batch_tokens == "auto" else job.parallel.micro_batch_tokens
    return {dataset.name: score(model, dataset, evaluated_rows(dataset, job.train), budget) for dataset in datasets}


def _job(name: str, record: Record | None, overrides: Overrides) -> Job:
    changed = parse_overrides(overrides)
    values = record.job.model_dump() if record else {"model": {"source": name}, "data": {"train": "none"}}
    # The device and the shortened evaluation were the training run's choices, not this command's.
    fresh = {"launch.device": "auto", "train.eval_batches": None} | (
        {"data.val_size": 0} if "data.val" in changed else {}
    )
    job = build_job(values, fresh | changed)
    for key in changed:
        if key not in _KEYS:
            raise InputError(f"{key} has no effect on eval. It takes {', '.join(_KEYS)}.")
    if job.data.val is None and not job.data.val_size:
        raise InputError(f"{name} has no held-out data. Name some: data.val=rows.jsonl")
    return job


def _held_out(job: Job, record: Record | None, saved: SavedModel, reporter: Reporter) -> list[Dataset]:
    template, vocabulary = saved.template(job.data.template), saved.model.shape.vocabulary
    if record is None or not job.data.val_size:
        held_out = load_val_files(job.data, template, vocabulary, reporter.tokenizing)
        for dataset in held_out:
            warn_of_cut_rows(dataset.files[0], reporter)
        return held_out
    datasets = load_datasets(job.data, job.train.seed, template, vocabulary, reporter.tokenizing)
    if datasets.train.fingerprint() != record.fingerprints[TRAINING_DATA]:
        raise InputError(
            "The run's held-out split can't be made again, because its data or the data settings differ now; "
            "a new split could hold rows that it trained on. Name other data: data.val=rows.jsonl"
        )
    return datasets.held_out
