"""The `branch` command: a new run folder that holds another run's checkpoint, and a changed job."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from anygauge.checkpoint.run_folder import Record, RunFolder
from anygauge.checkpoint.store import Checkpoint
from anygauge.data.legs import DataLeg
from anygauge.job.errors import InputError, first_line
from anygauge.job.load import Overrides, build_job, parse_overrides, run_folder, with_rivals_cleared
from anygauge.job.places import link_or_copy, new_files, user_path
from anygauge.job.schema import Job, ParallelSection
from anygauge.job.user_code import UserCode
from anygauge.models.source import RUN_RECORD, checkpoint_path
from anygauge.models.weights.published import misfit
from anygauge.optim.schedule import learning_rate
from anygauge.parallel.placement import trained_shapes
from anygauge.training.reporting.metrics import metrics_up_to, read_metrics
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run import resume
from anygauge.training.run.preflight import Checked, Request, check
from anygauge.training.steering.finding import open_run, whole_checkpoint


class Fork(NamedTuple):
    """Where a branch leaves its parent."""

    run: RunFolder
    record: Record
    step: int


def find_fork(name: str, step: int | None) -> Fork:
    if path := checkpoint_path(name):
        named = path.name.removeprefix("step-")
        if not named.isdecimal() or step not in (None, int(named)):
            raise InputError("Give a run and --step, or one of its checkpoints as RUN/checkpoints/step-N.")
        return Fork(*open_run(path.parent.parent), int(named))
    run, record = open_run(user_path(name))
    if step is None and not record.saved_step:
        raise InputError(f"{name} has no checkpoint to branch from. See checkpoint.every.")
    return Fork(run, record, record.saved_step if step is None else step)


def branch_job(fork: Fork, out: Path, overrides: Overrides) -> Job:
    changed = parse_overrides(overrides)
    if "output" in changed:
        raise InputError("A branch's output is its second argument. Leave out output=.")
    values = fork.record.job.model_dump()
    if "data.weights" in changed:  # a phase that has begun would win over them
        values["data"]["phases"] = [each for each in values["data"]["phases"] if each["after_step"] > fork.step]
    job = build_job(values, {"train.wandb_name": None} | with_rivals_cleared(changed) | {"output": out.absolute()})
    child = RunFolder(run_folder(job))
    if (child.path / RUN_RECORD).exists():
        raise InputError(f"{child.path} already holds a run. To go on with it, train {child.path / 'job.yaml'}.")
    if fork.run.owns(child.path):
        raise InputError(f"{out} is among the parent's own files. Choose another folder.")
    return job


def branch(fork: Fork, job: Job, code: UserCode, reporter: Reporter) -> Job:
    child = RunFolder(run_folder(job))
    with child.claimed():
        checkpoint = whole_checkpoint(fork.run, fork.step)
        checked = _checked(fork, job, child, code, reporter)
        _check_fit(checkpoint, fork, checked)
        record, changes = checked.record, resume.changes(fork.record, checked.record)
        record.legs, record.choices = checked.inputs.stored_legs(), fork.record.choices
        record.began_in_format = fork.record.began_in_format
        parent = {"run": str(fork.run.path.absolute()), "id": fork.record.id, "step": fork.step}
        record.parent = parent | {"changes": changes}
        try:
            with new_files(child.path) as draft:  # run.json is the last to arrive
                _write(RunFolder(draft), fork, checkpoint, record)
        except OSError as error:
            raise InputError(f"Can't copy {checkpoint.folder} to {child.path}: {first_line(error)}.") from None
    _report(fork, checked, changes, reporter)
    reporter.note(f"To train it: anygauge train {child.path / 'job.yaml'}")
    return record.job


def _checked(fork: Fork, job: Job, child: RunFolder, code: UserCode, reporter: Reporter) -> Checked:
    """As `train` will check it. A layout is left to `train` if the number of ranks depends on the machine."""
    legs = [leg for leg in fork.record.legs if DataLeg.parse(leg).after <= fork.step]  # its job decides the rest
    earlier, procs = replace(fork.record, finished=False, saved_step=fork.step, skipped=[], legs=legs), job.launch.procs
    alone = job.model_copy(update={"parallel": ParallelSection(kernels=job.parallel.kernels)})
    tried, ranks = (alone, 1) if procs == "auto" else (job, job.launch.nodes * procs)
    request = Request(tried, str(child.path), overwrite=False, accept_changes=True, quiet=True, code=code)
    checked = check(request, child, earlier, ranks, reporter)
    checked.record.job.parallel = job.parallel
    return checked


def _check_fit(checkpoint: Checkpoint, fork: Fork, checked: Checked) -> None:
    before, now = fork.record.job.optimizer.kind, checked.record.job.optimizer.kind
    weights_only = f"To take only its weights, train with model.source={checkpoint.folder}."
    if problem := misfit(checkpoint.shapes, trained_shapes(checked.inputs.model)):
        raise InputError(f"{checkpoint.folder} does not fit this job: {problem}. {weights_only}")
    if before != now:
        raise InputError(f"{checkpoint.folder} has the state of {before}, which {now} can't use. {weights_only}")
    resume.refuse_skips_in_the_past(fork.record, checked.record, fork.step)
    if checked.record.steps <= fork.step:
        raise InputError(
            f"The branch starts after step {fork.step:,}, and its job has {checked.record.steps:,} steps. "
            "A length counts from the parent's first step: raise train.steps or train.tokens."
        )


def _write(child: RunFolder, fork: Fork, checkpoint: Checkpoint, record: Record) -> None:
    (folder := child.checkpoints.path(fork.step)).mkdir(parents=True)
    for file in checkpoint.files():
        link_or_copy(file, folder / file.name)
    child.metrics.write_text(metrics_up_to(fork.run, checkpoint.progress), encoding="utf-8")
    if fork.run.references.exists():
        shutil.copyfile(fork.run.references, child.references)
    child.write_record(record)


def _report(fork: Fork, checked: Checked, changes: list[str], reporter: Reporter) -> None:
    def rate(step: int) -> float:
        return learning_rate(job.schedule, job.optimizer.lr, step, record.steps, checked.inputs.order.examples_after)

    step, record, job = fork.step, checked.record, checked.record.job
    rates = f"{rate(step + 1):.3g} in its first step and {rate(record.steps):.3g} in its last"
    # The parent's job may have changed since that step.
    if used := [line["lr"] for line in read_metrics(fork.run) if line["step"] <= step and line.get("lr") is not None]:
        rates += f"; the parent's was {used[-1]:.3g}"
    reporter.facts(
        [
            ("Parent", f"{fork.run.path}, after step {step:,} of {fork.record.steps:,}"),
            ("Steps", f"{record.steps - step:,} more, up to step {record.steps:,}"),
            ("Rate", rates),
            *(("Changed" * (change == changes[0]), change) for change in changes),
        ]
    )
    resume.warn_of_data(fork.record, checked.inputs, reporter)
