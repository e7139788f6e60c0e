"""Takes a job from its inputs to a finished run folder: check, load, loop, save."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.checkpoint.store import Checkpoint, DamagedCheckpoint, Progress
from anygauge.devices.device import Compute, choose_compute, free_memory
from anygauge.devices.host_memory import keep_freed_memory
from anygauge.job.errors import InputError, Interrupted, RunError
from anygauge.job.schema import Job
from anygauge.models.weights import BASE_WEIGHTS, StartingWeights
from anygauge.training import resume
from anygauge.training.inputs import HELD_OUT_DATA, Inputs, gather_inputs
from anygauge.training.loop import Loop
from anygauge.training.memory import MicroBatching, choose_micro_batching
from anygauge.training.metrics import MetricsLog, last_value
from anygauge.training.model_folder import write_model_folder
from anygauge.training.optimizer import AdamW
from anygauge.training.reporter import Reporter
from anygauge.training.signals import StopRequest
from anygauge.training.summary import report_run


@dataclass(frozen=True)
class Result:
    """A finished run. The losses are the last that it logged."""

    output: Path
    model: Path
    steps: int
    loss: float | None
    eval_loss: float | None


def train(job: Job, output: Path, reporter: Reporter, overwrite: bool, accept_changes: bool) -> Result:
    run = RunFolder(output)
    with run.claimed():
        earlier = run.read_record() if run.has_trained() and not overwrite else None
        inputs = gather_inputs(resume.with_recorded_revision(job, earlier) if earlier else job, reporter)
        _refuse_inputs_inside(run, inputs)
        compute = choose_compute(job.launch, job.train.precision)
        choices = _choose(inputs, compute, earlier)
        weights = StartingWeights(inputs.blueprint, inputs.model, job.train.seed)
        record = Record(inputs.job, inputs.steps, inputs.fingerprints() | weights.fingerprints(), choices)

        changes = resume.changes(earlier, record) if earlier else []
        if changes and not accept_changes:
            raise resume.refuse_changes(run, changes)
        if earlier and earlier.finished and earlier.steps == record.steps and run.model.exists():
            reporter.note(f"{output} has finished its {record.steps:,} steps. Ask for more steps or epochs to go on.")
        else:
            checkpoint = resume.checkpoint_to_resume(run, inputs.model, record.steps, reporter) if earlier else None
            with _explaining_memory_errors(), _own_random_state(compute):
                optimizer = _load(inputs, compute, weights, checkpoint, record)
                report_run(inputs, compute, MicroBatching(**choices["micro_batching"]), reporter)
                progress = _take_up(run, checkpoint, earlier, record, reporter)
                _run(run, inputs, optimizer, progress, record, reporter)
        return Result(output, run.model, record.steps, last_value(run, "loss"), last_value(run, "eval_loss"))


def _choose(inputs: Inputs, compute: Compute, earlier: Record | None) -> dict:
    """What `auto` becomes. A resume on the same layout keeps its choices, as other ones would round differently."""
    job, datasets = inputs.job, inputs.datasets
    longest = int(max(dataset.lengths.max() for dataset in (datasets.train, *datasets.held_out)))
    layout = {"hardware": compute.hardware, "precision": compute.precision, "longest_example": longest}
    layout |= job.parallel.model_dump(include={"micro_batch_tokens", "recompute"})
    if earlier and earlier.choices.get("layout") == layout:
        return earlier.choices
    step_tokens = int(np.sort(datasets.train.lengths)[-job.train.batch_size :].sum())
    free = free_memory(compute.device)
    batching = choose_micro_batching(inputs.model, compute, job.parallel, longest, step_tokens, free)
    return {"layout": layout, "micro_batching": asdict(batching)}


def _load(
    inputs: Inputs, compute: Compute, weights: StartingWeights, checkpoint: Checkpoint | None, record: Record
) -> AdamW:
    model = inputs.model
    model.allocate(compute.device, compute.dtype)
    model.recompute = record.choices["micro_batching"]["recompute"]
    weights.load(frozen_only=checkpoint is not None)
    optimizer = AdamW(model, inputs.job.optimizer)
    if checkpoint is not None:
        checkpoint.restore(optimizer.tensors())
    if compute.device.type == "cpu":
        keep_freed_memory()
    return optimizer


def _take_up(
    run: RunFolder, checkpoint: Checkpoint | None, earlier: Record | None, record: Record, reporter: Reporter
) -> Progress:
    """The first write to the folder. Everything that could refuse the job has passed."""
    if checkpoint is None or earlier is None:
        if earlier is not None:
            reporter.note("The earlier attempt left no checkpoint, so the run starts again. See checkpoint.every.")
        run.clear()
        run.write_record(record)
        return Progress()
    progress = checkpoint.progress
    reporter.note(f"Resuming after step {progress.step:,} of {record.steps:,}.")
    for change in resume.changes(earlier, record):
        reporter.warn(f"Going on although {change}.")
    if record.steps > earlier.steps and record.job.schedule.shape != "constant":
        reporter.note(f"The learning rate now follows the schedule of a {record.steps:,}-step run.")
    if not record.job.train.keep_best or earlier.fingerprints[HELD_OUT_DATA] != record.fingerprints[HELD_OUT_DATA]:
        progress.best_step = progress.best_loss = None
    run.write_record(record)
    return progress


def _run(
    run: RunFolder, inputs: Inputs, optimizer: AdamW, progress: Progress, record: Record, reporter: Reporter
) -> None:
    micro_batch_tokens, tokens_before = record.choices["micro_batching"]["tokens"], progress.tokens
    stop = StopRequest(lambda: reporter.note("Stopping after this step, to save. Ctrl-C again quits at once."))
    with stop, closing(MetricsLog(run, progress)) as metrics:
        loop = Loop(inputs, optimizer, micro_batch_tokens, progress, run.checkpoints, metrics, reporter, stop)
        _write_ranks(run, inputs, 0)
        try:
            loop.run()
        finally:
            _write_ranks(run, inputs, progress.tokens - tokens_before)
            metrics.plot()
        if progress.step > 0:
            chosen = _chosen_checkpoint(run, progress, reporter)
            write_model_folder(run.model, inputs, chosen, record.fingerprints[BASE_WEIGHTS])
        if not loop.finished:
            raise Interrupted(
                f"Stopped after step {progress.step:,} of {record.steps:,}. Run the same command again to go on.",
                stop.signal_number,
            )
        record.finished = True
        run.write_record(record)
    reporter.note(f"Finished. The {'adapter' if inputs.job.lora else 'model'} is in {run.model}")


def _chosen_checkpoint(run: RunFolder, progress: Progress, reporter: Reporter) -> Checkpoint:
    step = progress.best_step or progress.step
    try:
        checkpoint = Checkpoint(run.checkpoints.path(step))
        if step != progress.step:
            checkpoint.verify()
    except DamagedCheckpoint as damage:
        raise RunError(
            f"Can't write the model from {run.checkpoints.path(step)}: {damage}.\n"
            "To take the last step instead, run again with train.keep_best=false --accept-changes."
        ) from None
    if progress.best_step:
        reporter.note(f"Keeping step {step:,}, which had the lowest held-out loss: {progress.best_loss:.4f}.")
    return checkpoint


def _write_ranks(run: RunFolder, inputs: Inputs, tokens: int) -> None:
    parameters = sum(parameter.numel() for parameter in inputs.model.parameters())
    rank = {"rank": 0, "host": socket.gethostname(), "device": str(inputs.model.device)}
    run.write_json("ranks.json", [rank | {"parameters": parameters, "tokens": tokens}])


def _refuse_inputs_inside(run: RunFolder, inputs: Inputs) -> None:
    blueprint = inputs.blueprint
    sources = [blueprint.source, blueprint.tokenizer_source, *([blueprint.adapter.source] if blueprint.adapter else [])]
    for path in (*(source.folder for source in sources), *(file.path for file in inputs.datasets.files)):
        if run.owns(path):
            raise InputError(f"The job reads {path}, which its own run would replace. Choose another output.")


@contextmanager
def _own_random_state(compute: Compute) -> Iterator[None]:
    """Dropout seeds PyTorch's global generator, which belongs to the calling program."""
    with torch.random.fork_rng([compute.device] if compute.device.type == "cuda" else []), torch.enable_grad():
        yield


@contextmanager
def _explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise RunError(
            "The device ran out of memory. Run again with a lower parallel.micro_batch_tokens or with "
            "parallel.recompute=full; neither changes what is learned."
        ) from None
