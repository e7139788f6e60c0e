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
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or the folder or hub id of a model or adapter.")]


@app.command()
def train(
    arguments: JobArguments = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Delete the run in `output` and start again.")] = False,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume although the job or its data changed.")
    ] = False,
) -> None:
    """Run a job, or resume it.

    \b
    anygauge train model.source=HuggingFaceTB/SmolLM2-135M-Instruct \\
        data.train=rows.json lora.rank=16 output=runs/mine
    """
    from anygauge import api

    # Under a launcher every rank finds the same typo, before they have met and can agree on who tells.
    with _reporting_failures(silent=os.environ.get("LOCAL_RANK", "0") != "0"):
        job = api.checked_job(_job(arguments))
    with _reporting_failures():
        api.train(job, overwrite=overwrite, accept_changes=accept_changes)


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an example may hold characters that the terminal lacks
    app(prog_name="anygauge")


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
    except (InputError, ToldElsewhere) as error:
        if isinstance(error, InputError) and not silent:
            raise _exit(f"Error: {error}", 2) from None
        time.sleep(ToldElsewhere.SECONDS_FOR_THE_FIRST)
        raise typer.Exit(2 if silent else 1) from None
    except (RunError, OSError) as error:
        raise _exit(f"Error: {error}", 1) from None
    except Interrupted as stop:
        raise _exit(str(stop), 128 + stop.signal_number) from None
    except KeyboardInterrupt:
        raise _exit("Interrupted.", 128 + signal.SIGINT) from None


def _exit(message: str, status: int) -> typer.Exit:
    if message:
        print(message, file=sys.stderr)
    return typer.Exit(status)
