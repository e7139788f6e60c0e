"""The commands, as Python functions. Each imports torch only once its arguments have passed the quick checks."""

import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anygauge.data.readers.sources import find_sources, is_local
from anygauge.job.data_keys import SourceEntry
from anygauge.job.data_words import describe_data, long_on_mock
from anygauge.job.errors import InputError
from anygauge.job.load import Overrides, build_job, parse_overrides, run_folder
from anygauge.job.places import PathLike, user_path
from anygauge.job.python_rows import source_name
from anygauge.job.schema import Job
from anygauge.job.step_ranges import Steps
from anygauge.job.user_code import Code, UserCode
from anygauge.launch import process
from anygauge.launch.launchers import is_first_rank, rank_seat
from anygauge.loader import load_job
from anygauge.metrics import METRICS
from anygauge.training.reporting.callbacks import Callback, Callbacks
from anygauge.training.reporting.reporter import Reporter

if TYPE_CHECKING:
    from anygauge.diagnosis.report import Diagnosis
    from anygauge.planning.result import Plan
    from anygauge.serving.comparison import RunComparison
    from anygauge.serving.export import Export
    from anygauge.training.evaluation import Score
    from anygauge.training.run.lifecycle import Result
    from anygauge.tuning.outcome import Tuned


_EXAMPLES_SHOWN = 3


@dataclass(frozen=True)
class Prepared:
    """Windows count as rows. `tokens` is one epoch's. Cut and dropped rows are counted over held-out files too."""

    rows: int
    held_out_rows: int
    cut_rows: int
    dropped_rows: int
    tokens: int


def train(
    job: Job | PathLike,
    *,
    overwrite: bool = False,
    accept_changes: bool = False,
    callbacks: Sequence[Callback] = (),
    code: Code = (),
    quiet: bool = False,
) -> "Result":
    """Run a job, or resume it if its `output` holds an unfinished run.

    A different job's run in that folder is refused, unless `overwrite` replaces it or `accept_changes` resumes it.
    Each callback gets every line of the metrics, and may raise `StopTraining`.
    `code` is the Python files, or the functions themselves, that the job's own metrics, layers, loss
    and optimizer come from.
    """
    job, own_code = checked_job(job), UserCode(code)
    output = str(run_folder(job))
    if overwrite and accept_changes:
        raise InputError("--overwrite starts again and --accept-changes goes on. Give only one.")
    _refuse_dry_run(job)
    tell_changes(job.origin.changes, quiet)
    with process.importing():
        from anygauge.launch import start
        from anygauge.launch.keeping import with_kept_inputs
        from anygauge.training.run.preflight import Request

    listening = Callbacks(callbacks)
    with own_code.in_use(), with_kept_inputs(job, overwrite, _reporter(quiet)) as job:
        result = start.train(Request(job, output, overwrite, accept_changes, quiet, listening, own_code))
    listening.raise_their_error()
    return result


def tune(
    model: PathLike,
    data: Any,
    overrides: Overrides = (),
    *,
    overwrite: bool = False,
    accept_changes: bool = False,
    code: Code = (),
    quiet: bool = False,
) -> "Tuned":
    """Choose the settings from the data, the model and the device, train, and compare the model before and after.

    `data` names a source, or is the rows. Any key in `overrides` replaces a choice.
    The same call again resumes the run.
    """
    given, source = parse_overrides(overrides), source_name(data)
    own_code = UserCode(code)
    if (seat := rank_seat()) and seat.count > 1:
        raise InputError("tune starts its own ranks, so run it without a launcher. Its job.yaml runs under any.")
    if is_local(source):
        find_sources([SourceEntry(source=source)], "data.train")
    with process.importing():
        from anygauge.tuning.choosing import Chooser
        from anygauge.tuning.outcome import report_outcome

    with closing(_reporter(quiet)) as reporter, own_code.in_use():
        chooser = Chooser(os.fspath(model), source, given, reporter)
        job = chooser.choose(overwrite)
        process.has_computed = True
        reporter.facts(chooser.reasons)
        reporter.note("")
        result = train(job, overwrite=overwrite, accept_changes=accept_changes, code=code, quiet=quiet)
        return report_outcome(job, result, reporter)


def submit(job: Job | PathLike, *, to: str, dry_run: bool = False, accept_changes: bool = False) -> str:
    """Hand a job to `slurm` or `kubernetes`, and return its answer.

    With `dry_run`, return the batch script or the manifests instead.
    """
    from anygauge.submission import kubernetes, slurm

    if to not in ("slurm", "kubernetes"):
        raise InputError(f"Can't submit to {to!r}. Give --to slurm or --to kubernetes.")
    job = checked_job(job, finds_files=to == "slurm" and not dry_run)  # a pod's files are not on this machine
    folder = run_folder(job)
    _refuse_dry_run(job)
    if own := [name for name in job.train.metrics if name not in METRICS]:
        raise InputError(
            f"submit sends no code, so the metric {own[0]} would be missing. "
            "Take the script from --dry-run without it, and add it and --code to the train command there."
        )
    has_own_layers = job.model.overrides.get("model_type") == "custom"
    has_own_loss = job.train.loss not in (None, "dft")
    if has_own_loss or job.optimizer.kind not in ("adamw", "muon") or has_own_layers:
        raise InputError(
            "submit sends no code, so the job's own layer, loss or optimizer would be missing. "
            "Take the script from --dry-run without it, and add it and --code to the train command there."
        )
    tell_changes(job.origin.changes)
    print(f"Data: {describe_data(job)}", *(f"Warning: {each}" for each in long_on_mock(job)), sep="\n", file=sys.stderr)
    if job.origin.rank_batch and folder.is_dir():
        from anygauge.checkpoint.run_folder import RunFolder
        from anygauge.training.run.resume import with_recorded_choices

        earlier = RunFolder(folder).read_record()
        job = with_recorded_choices(job, earlier) if earlier else job
    if to == "slurm":
        return (slurm.script if dry_run else slurm.submit)(job, accept_changes)
    return (kubernetes.manifests if dry_run else kubernetes.submit)(job, accept_changes)


def branch(
    run: PathLike,
    out: PathLike,
    overrides: Overrides = (),
    *,
    step: int | None = None,
    code: Code = (),
    quiet: bool = False,
) -> Job:
    """Make `out` a new run that goes on from a checkpoint of `run`, with some keys changed. Returns its job, to train.

    It has the checkpoint's weights, optimizer state and place in the data. `step` defaults to the latest checkpoint.
    """
    own_code = UserCode(code)
    from anygauge.launch.keeping import with_kept_inputs
    from anygauge.training.steering import branch

    fork = branch.find_fork(os.fspath(run), step)
    job = checked_job(branch.branch_job(fork, user_path(out), overrides))
    with own_code.in_use(), closing(_reporter(quiet)) as reporter, with_kept_inputs(job, False, reporter) as job:
        return branch.branch(fork, job, own_code, reporter)


def rewind(run: PathLike, *, to: int | None = None, skip: Steps = (), quiet: bool = False) -> Job:
    """Take a run back to the checkpoint of step `to`, to pass over the steps `skip`. Returns its job, to train.

    `to` defaults to the latest checkpoint before those steps. What came after it is set aside, and not deleted.
    """
    from anygauge.training.steering.rewind import rewind

    return rewind(user_path(run), to, skip, _reporter(quiet))


def documents(run: PathLike, step: int, *, code: Code = (), quiet: bool = False) -> list[dict[str, Any]]:
    """What a step of a run trains on, with an item for each document or row in each of its examples."""
    from anygauge.training.steering.documents import documents

    with closing(_reporter(quiet)) as reporter, UserCode(code).in_use():
        return documents(user_path(run), step, reporter)


def plan(
    job: Job | PathLike,
    *,
    hardware: PathLike | None = None,
    search: bool = False,
    dry_run: bool = False,
    code: Code = (),
    quiet: bool = False,
) -> "Plan":
    """Check a job, and predict its memory, its traffic and its time on this machine or on other `hardware`.

    `search` also ranks the layouts that fit. `dry_run` also takes one step on tensors without values.
    """
    job = checked_job(job, finds_files=False, may_lack=True)
    tell_changes(job.origin.changes, quiet)
    with process.importing():
        from anygauge.planning.command import make_plan
        from anygauge.serving.starting_model import opened

    name = None if hardware is None else os.fspath(hardware)
    with UserCode(code).in_use(), opened(job) as job:
        return make_plan(job, name, search, dry_run or job.origin.dry_run, _reporter(quiet))


def prepare(
    job: Job | PathLike,
    *,
    out: PathLike | None = None,
    dump: PathLike | None = None,
    code: Code = (),
    quiet: bool = False,
) -> Prepared:
    """Tokenize a job's data into the cache, and show what will be trained. Needs no weights.

    With `out`, also write all of `data.train` as Megatron's `out`.bin and `out`.idx. With `dump`, also write the ids
    of every training sequence to that file, and which of them train.
    """
    job = checked_job(job)
    tell_changes(job.origin.changes, quiet)
    from anygauge.data.datasets.dump import check_dump_file, write_dump
    from anygauge.data.datasets.megatron_files import check_new_prefix, write_megatron_files
    from anygauge.serving.starting_model import opened
    from anygauge.training.reporting.data_summary import report_data
    from anygauge.training.run.inputs import gather_inputs

    if out is not None:
        check_new_prefix(user_path(out))
    if dump is not None:
        check_dump_file(user_path(dump))
    reporter = _reporter(quiet)
    with UserCode(code).in_use(), opened(job) as job:
        inputs = gather_inputs(job, reporter)
    report_data(inputs, _EXAMPLES_SHOWN, reporter)
    datasets = inputs.datasets
    if out is not None:
        write_megatron_files(datasets.train, user_path(out), inputs.model.config.vocabulary)
        reporter.note(f"Wrote {out}.bin and {out}.idx.")
    if dump is not None:
        if not datasets.train_files:
            raise InputError("Mock data is a million windows of random tokens. Give data.train a file to dump.")
        write_dump(datasets.train, user_path(dump))
        reporter.note(f"Wrote {dump}.")
    return Prepared(
        rows=len(datasets.train),
        held_out_rows=sum(map(len, datasets.held_out)),
        cut_rows=sum(file.tally.cut for file in datasets.token_files),
        dropped_rows=sum(file.tally.dropped for file in datasets.token_files),
        tokens=datasets.train.tokens,
    )


def evaluate(run: PathLike, overrides: Overrides = (), *, code: Code = (), quiet: bool = False) -> "dict[str, Score]":
    """Loss, perplexity and task metrics on each of a run's held-out sets, or on the files that `data.val` names."""
    own_code = UserCode(code)
    from anygauge.serving import evaluate
    from anygauge.training.evaluation import with_each_source

    with closing(_reporter(quiet)) as reporter, own_code.in_use():
        scores = evaluate.evaluate(os.fspath(run), overrides, own_code, reporter)
    for name, score in with_each_source(scores).items():
        size = f"{score.rows:,} rows, {score.tokens:,} trained tokens"
        perplexity = "" if "reward_margin" in score.metrics else f", perplexity {score.perplexity:.3f}"
        loss = f"loss {score.loss:.4f}{perplexity} ({size})"
        reporter.note(f"{name}: {loss if score.tokens else f'{score.rows:,} rows, with no answers to take a loss on'}")
        for metric, value in score.metrics.items():
            _, is_of_a_label, label = metric.partition("/label=")
            reporter.note(f"    {label}: {value:.3f}" if is_of_a_label else f"  {metric} {value:.4f}")
    return scores


def generate(
    run: PathLike,
    data: Any,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    max_tokens: int = 512,
    temperature: float = 0.0,
    samples: int | None = None,
    overwrite: bool = False,
    code: Code = (),
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Answer each row of `data`. Returns the rows with `generated` and `generated_tokens`, as lists with `samples`.

    With `out`, they are also written there as they end, and the same call again goes on where this one stopped.
    """
    from anygauge.serving.answer_file import AnswerFile

    file = None if out is None else AnswerFile(user_path(out), overwrite)
    from anygauge.serving.generate import Wanted, generate

    with closing(_reporter(quiet)) as reporter, UserCode(code).in_use():
        return generate(
            os.fspath(run), source_name(data), overrides, Wanted(max_tokens, temperature, samples), file, reporter
        )


def chat(
    run: PathLike,
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    system: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    max_tokens: int = 512,
    temperature: float = 0.0,
    code: Code = (),
) -> str:
    """One answer, to a text or to a list of messages. For several, or to stream, keep a `Chat`."""
    from anygauge.serving.chat import Chat

    with UserCode(code).in_use():
        return Chat(run, system=system, tools=tools, max_tokens=max_tokens, temperature=temperature).ask(prompt)


def export(
    run: PathLike,
    out: PathLike,
    *,
    format: str | None = None,
    dtype: str | None = None,
    base: PathLike | None = None,
    template: str = "auto",
    average: Steps | None = None,
    code: Code = (),
    quiet: bool = False,
) -> "Export":
    """Write a run's result as a Hugging Face folder (`hf`) or a GGUF file (`gguf`), with any adapter merged in.

    The format is hf unless `out` ends in .gguf. The type is fp32 for hf and fp16 for gguf, unless given.
    GGUF's types of fewer than 8 bits, such as q4_k_m, need llama.cpp's llama-quantize on the PATH.
    `base` replaces the base model that an adapter names, and `template` the chat template that is saved with it.
    With `average`, such as "800-1000" or [800, 900], the weights are the mean of the run's checkpoints of those steps.
    """
    path = user_path(out)
    format = format or ("gguf" if path.suffix.lower() == ".gguf" else "hf")
    if format == "hf":
        from anygauge.serving.export import export as write
    elif format != "gguf":
        raise InputError(f"Can't export in the format {format!r}. Choose hf or gguf.")
    elif importlib.util.find_spec("gguf") is None:
        raise InputError("Writing GGUF needs the gguf package: pip install 'anygauge[gguf]'.")
    else:
        from anygauge.serving.gguf.export import export as write
    dtype = dtype or ("fp32" if format == "hf" else "fp16")
    from anygauge.serving.average import averaged

    reporter = _reporter(quiet)
    source = nullcontext(os.fspath(run)) if average is None else averaged(os.fspath(run), average, path, reporter)
    with UserCode(code).in_use(), source as name:
        return write(name, path, dtype, reporter, os.fspath(base) if base else None, template)


def compare(
    *runs: PathLike,
    prompts: Sequence[str] = (),
    max_tokens: int = 256,
    out: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> "RunComparison":
    """The settings in which runs differ, their scores and their answers. Their curves are drawn into `out`."""
    from anygauge.display.comparison import show_comparison
    from anygauge.serving import comparison

    made = comparison.compare(runs, prompts, max_tokens, out, overwrite)
    show_comparison(made, _reporter(quiet))
    return made


def push(run: PathLike, repo: str, *, public: bool = False, overwrite: bool = False, quiet: bool = False) -> str:
    """Upload a run's model, or a model's folder, to the Hugging Face hub. Returns the repository's address."""
    from anygauge.serving.sharing import upload

    return upload.push(user_path(run), repo, public, overwrite, _reporter(quiet))


def doctor(*, quiet: bool = False) -> "Diagnosis":
    """Try each fast path on this device against its plain reference, and describe the machine."""
    from anygauge.diagnosis.report import diagnose

    return diagnose(_reporter(quiet))


def checked_job(job: Job | PathLike, finds_files: bool = True, may_lack: bool = False) -> Job:
    if isinstance(job, Job):
        build_job(job.model_dump())  # an edit to one section is not checked against the others as it is made
    else:
        job = load_job(job)
    if job.origin.lacks and not may_lack:
        raise InputError("\n".join(job.origin.lacks))
    for key in ("train", "val", "test") if finds_files else ():
        find_sources([each for each in job.data.entries(key) if is_local(each.source)], f"data.{key}")
    return job


def tell_changes(changes: tuple[str, ...], quiet: bool = False) -> None:
    if changes and not quiet and is_first_rank():
        print("Not as in the original program:", *changes, sep="\n  ", file=sys.stderr)


def _refuse_dry_run(job: Job) -> None:
    if job.origin.dry_run:
        raise InputError("This job asks for a dry run, which trains nothing. Give it to plan.")


def _reporter(quiet: bool) -> Reporter:
    from anygauge.display.terminal import new_reporter

    return new_reporter(quiet)
