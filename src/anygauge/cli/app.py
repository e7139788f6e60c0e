"""The commands. Status 2 is bad input, 1 a run that failed, and 128 plus its number a signal."""

import io
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from anygauge.job.errors import InputError, Interrupted, RunError, ToldElsewhere
from anygauge.launch import process

if TYPE_CHECKING:
    from anygauge.job.schema import Job

app = typer.Typer(
    help="Train a language model, try it, and export it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

JobArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[JOB] [key=value ...]", help="A job file or a recipe, settings, or both.", show_default=False
    ),
]
AcceptChanges = Annotated[bool, typer.Option("--accept-changes", help="Resume although the job or its data changed.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or the folder or hub id of a model or adapter.")]


@app.command()
def train(
    arguments: JobArguments = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Delete the run in `output` and start again.")] = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Run a job, or resume it.

    \b
    anygauge train model.source=HuggingFaceTB/SmolLM2-135M-Instruct \\
        data.train=rows.json lora.rank=16 output=runs/mine
    """
    from anygauge import api
    from anygauge.launch.launchers import is_first_on_its_machine

    # Under a launcher every rank finds the same typo, before they have met and can agree on who tells.
    with _reporting_failures(silent=not is_first_on_its_machine()):
        job = api.checked_job(_job(arguments))
    with _reporting_failures():
        api.train(job, overwrite=overwrite, accept_changes=accept_changes)


@app.command()
def submit(
    to: Annotated[str, typer.Option(metavar="slurm|kubernetes", help="The scheduler.")],
    arguments: JobArguments = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the batch script or the manifests.")] = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Run a job on a cluster, or resume it there.

    \b
    anygauge submit job.yaml launch.nodes=4 launch.procs=8 submit.hours=12 --to slurm
    """
    from anygauge import api

    with _reporting_failures():
        print(api.submit(_job(arguments), to=to, dry_run=dry_run, accept_changes=accept_changes).rstrip("\n"))


@app.command()
def prepare(
    arguments: JobArguments = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PREFIX", help="Also write the text as Megatron's PREFIX.bin and PREFIX.idx.")
    ] = None,
) -> None:
    """Tokenize a job's data and show what will be trained."""
    from anygauge import api

    with _reporting_failures():
        api.prepare(_job(arguments), out=out)


@app.command("eval")
def evaluate(
    run: Run,
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[key=value ...]", help="Such as data.val=rows.jsonl.", show_default=False),
    ] = None,
) -> None:
    """Print loss and perplexity on held-out data."""
    from anygauge import api

    with _reporting_failures():
        api.evaluate(run, settings or [])


@app.command()
def chat(
    run: Run,
    prompt: Annotated[str | None, typer.Option(help="Answer this and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_tokens: Annotated[int, typer.Option(help="The longest answer.")] = 512,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
) -> None:
    """Talk to the result."""
    from anygauge.display.terminal import printable
    from anygauge.serving.chat import Chat

    with _reporting_failures():
        conversation = Chat(run, system=system, max_tokens=max_tokens, temperature=temperature)
        for question in _questions() if prompt is None else [prompt]:
            for text in conversation.stream(question):
                print(printable(text), end="", flush=True)
            print(flush=True)


@app.command()
def export(
    run: Run,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")],
    format: Annotated[str, typer.Option(help="hf: a Hugging Face model folder.")] = "hf",
    dtype: Annotated[str, typer.Option(help="fp32 is exact; bf16 and fp16 are half the size.")] = "fp32",
) -> None:
    """Write the result as one model, with its adapter merged in."""
    from anygauge import api

    with _reporting_failures():
        api.export(run, out, format=format, dtype=dtype)


@app.command()
def recipes() -> None:
    """List the ready jobs that `train` takes by name."""
    from anygauge.recipes.catalogue import descriptions

    listed = descriptions()
    for name, description in listed.items():
        print(f"{name:{max(map(len, listed))}}  {description}")


def main() -> None:
    process.take_over()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an example may hold characters that the terminal lacks
    try:
        app(prog_name="anygauge")
    except SystemExit as end:
        process.exit_if_only_supervised(int(end.code or 0))
        raise


def _job(arguments: list[str] | None) -> "Job":
    from anygauge.loader import load_job

    first, *rest = arguments or [""]
    if first and ("=" not in first or os.path.isfile(first)):  # noqa: PTH113 (Path raises on a long setting)
        return load_job(first, rest)
    return load_job(None, arguments or [])


def _questions() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        print("Type a message. Ctrl-D ends the chat.")
    while True:
        try:
            line = input("\n> " if typed else "")
        except EOFError:
            return
        if line.strip():
            yield line


@contextmanager
def _reporting_failures(silent: bool = False) -> Iterator[None]:
    try:
        yield
    except ToldElsewhere as error:
        raise _exit("", error.status) from None
    except InputError as error:
        raise _exit("" if silent else f"Error: {error}", 2) from None
    except (RunError, OSError) as error:
        raise _exit(f"Error: {error}", 1) from None
    except Interrupted as stop:
        raise _exit(str(stop), 128 + stop.signal_number) from None
    except KeyboardInterrupt:
        raise _exit("Interrupted.", 128 + signal.SIGINT) from None


def _exit(message: str, status: int) -> typer.Exit:
    if message:
        print(message, file=sys.stderr)
    else:
        time.sleep(ToldElsewhere.SECONDS_FOR_THE_FIRST)
    return typer.Exit(status)
