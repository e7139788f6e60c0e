"""The commands."""

import importlib.metadata
import io
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import anygauge
from anygauge.cli import result_commands, sharing_commands, steering_commands
from anygauge.cli.failures import reporting_failures
from anygauge.cli.job_arguments import (
    TAKES_FLAGS,
    CodeFiles,
    DialectName,
    IgnoreUnknown,
    JobArguments,
    Overwrite,
    Settings,
    job_from,
    read_arguments,
)
from anygauge.launch import process

app = typer.Typer(
    help="Train a language model, try it, and export it.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"anygauge {importlib.metadata.version('anygauge')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


AcceptChanges = Annotated[bool, typer.Option("--accept-changes", help="Resume although the job or its data changed.")]


@app.command()
def tune(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")],
    data: Annotated[str, typer.Argument(metavar="DATA", help="Questions and answers, texts and labels, or chats.")],
    settings: Settings = None,
    overwrite: Overwrite = False,
    accept_changes: AcceptChanges = False,
    code: CodeFiles = None,
) -> None:
    """Fine-tune a model on a file: choose the settings, train, and show the score before and after.

    \b
    anygauge tune HuggingFaceTB/SmolLM2-135M-Instruct faq.xlsx
    """
    with reporting_failures():
        anygauge.tune(model, data, settings or [], overwrite=overwrite, accept_changes=accept_changes, code=code or ())


@app.command(context_settings=TAKES_FLAGS)
def train(
    arguments: JobArguments = None,
    overwrite: Overwrite = False,
    accept_changes: AcceptChanges = False,
    code: CodeFiles = None,
    dialect: DialectName = None,
    ignore_unknown: IgnoreUnknown = False,
) -> None:
    """Run a job, or resume it.

    \b
    anygauge train model.source=HuggingFaceTB/SmolLM2-135M-Instruct \\
        data.train=rows.json lora.rank=16 output=runs/mine
    """
    from anygauge.api import checked_job
    from anygauge.launch.launchers import is_first_on_its_machine, is_first_rank

    # Under a launcher every rank finds the same typo, before they have met and can agree on who tells.
    with reporting_failures(silent=not is_first_on_its_machine()):
        job = job_from(arguments, dialect, ignore_unknown)
        job = job if job.origin.dry_run else checked_job(job)
    with reporting_failures():
        if not job.origin.dry_run:
            anygauge.train(job, overwrite=overwrite, accept_changes=accept_changes, code=code or ())
        elif is_first_rank():  # it stands in for all of them
            anygauge.plan(job, code=code or ())


@app.command(context_settings=TAKES_FLAGS)
def plan(
    arguments: JobArguments = None,
    hardware: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="Such as T4, 4090, A100 or H100, or a file. Default: this machine."),
    ] = None,
    search: Annotated[bool, typer.Option("--search", help="Rank the layouts that fit these devices.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Also take a step on tensors without values.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    code: CodeFiles = None,
    dialect: DialectName = None,
    ignore_unknown: IgnoreUnknown = False,
) -> None:
    """Check a job, and predict its memory and its time. Needs no weights and no accelerator.

    \b
    anygauge plan llama3_70b.pretrain --hardware H100 --search
    """
    from anygauge.job.documents import json_text

    with reporting_failures():
        job = job_from(arguments, dialect, ignore_unknown)
        made = anygauge.plan(job, hardware=hardware, search=search, dry_run=dry_run, code=code or (), quiet=as_json)
    if as_json:
        print(json_text(asdict(made)), end="")


@app.command(context_settings=TAKES_FLAGS)
def submit(
    to: Annotated[str, typer.Option(metavar="slurm|kubernetes", help="The scheduler.")],
    arguments: JobArguments = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the batch script or the manifests.")] = False,
    accept_changes: AcceptChanges = False,
    dialect: DialectName = None,
    ignore_unknown: IgnoreUnknown = False,
) -> None:
    """Run a job on a cluster, or resume it there.

    \b
    anygauge submit job.yaml launch.nodes=4 launch.procs=8 submit.hours=12 --to slurm
    """
    with reporting_failures():
        print(
            anygauge.submit(
                job_from(arguments, dialect, ignore_unknown), to=to, dry_run=dry_run, accept_changes=accept_changes
            ).rstrip("\n")
        )


@app.command(context_settings=TAKES_FLAGS)
def prepare(
    arguments: JobArguments = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PREFIX", help="Also write the text as Megatron's PREFIX.bin and PREFIX.idx.")
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each sequence's ids, and which of them train.")
    ] = None,
    code: CodeFiles = None,
    dialect: DialectName = None,
    ignore_unknown: IgnoreUnknown = False,
) -> None:
    """Tokenize a job's data and show what will be trained."""
    with reporting_failures():
        anygauge.prepare(job_from(arguments, dialect, ignore_unknown), out=out, dump=dump, code=code or ())


@app.command(context_settings=TAKES_FLAGS)
def convert(arguments: JobArguments = None, dialect: DialectName = None, ignore_unknown: IgnoreUnknown = False) -> None:
    """Write another trainer's job as ours, with a verdict on each key.

    \b
    anygauge convert llama3_lora_sft.yaml > job.yaml
    anygauge convert --dialect megatron --num-layers 12 --hidden-size 768 ...
    """
    from anygauge.dialects.account import whole_account
    from anygauge.job.documents import yaml_text
    from anygauge.job.load import short_job_yaml

    with reporting_failures():
        read = read_arguments(arguments, dialect, ignore_unknown)
    if read.verdicts:
        print(f"Read as {read.title}.", whole_account(read.verdicts), sep="\n", file=sys.stderr)
    if read.job is not None:
        print(short_job_yaml(read.job), end="")
    elif read.export:
        print("# This trains nothing. It is the same as this command.")
        print(yaml_text({"command": shlex.join(["anygauge", "export", *read.export.arguments])}), end="")
    else:
        print(f"# Not a job by itself. What {read.title} means in one:", yaml_text(read.settings), sep="\n", end="")


app.command()(steering_commands.branch)
app.command()(steering_commands.rewind)
app.command()(steering_commands.documents)
app.command("eval")(result_commands.evaluate)
app.command()(result_commands.generate)
app.command()(result_commands.chat)
app.command(context_settings=TAKES_FLAGS)(result_commands.export)
app.command()(sharing_commands.compare)
app.command()(sharing_commands.push)


@app.command()
def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False) -> None:
    """Try each fast path on this device against its plain reference. Paste the output into a bug report."""
    from anygauge.job.documents import json_text

    with reporting_failures():
        found = anygauge.doctor(quiet=as_json)
    if as_json:
        print(json_text(asdict(found)), end="")


@app.command()
def recipes() -> None:
    """List the ready jobs that `train` takes by name."""
    from anygauge.recipes.catalogue import descriptions

    listed = descriptions()
    for name, description in listed.items():
        print(f"{name:{max(map(len, listed))}}  {description}")


@app.command()
def schema() -> None:
    """Print a JSON Schema of job files, for editors."""
    from anygauge.job.documents import json_text
    from anygauge.job.json_schema import json_schema

    print(json_text(json_schema()), end="")


def main(arguments: list[str] | None = None) -> None:
    process.take_over()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an example may hold characters that the terminal lacks
    try:
        app(arguments, prog_name="anygauge")
    except SystemExit as end:
        process.exit_if_only_supervised(int(end.code or 0))
        raise


def run_as(dialect: str) -> None:
    """In place of another trainer's program."""
    from anygauge.dialects.usage import command_line, usage

    words = sys.argv[1:]
    if not words or {"-h", "--help"} & set(words):
        print(usage(dialect))
    else:
        main(command_line(dialect, words))
